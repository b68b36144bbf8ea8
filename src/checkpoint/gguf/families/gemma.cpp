// Gemma 2, 3 and 4.

#include <algorithm>

#include "checkpoint/gguf/architectures.h"
#include "checkpoint/gguf/config_builder.h"

namespace graft::gguf {
namespace {

// The file does not give the queries' scale. It is that of the head, except in the 27B models.
void read_gemma_2_or_3(ConfigBuilder& builder, int num_layers_of_27b, double default_theta) {
  builder.read_decoder(default_theta);
  builder.read_biases();
  Json& config = builder.config;
  config["query_pre_attn_scalar"] =
      builder.num_layers == num_layers_of_27b
          ? builder.hidden_size / config["num_attention_heads"].get<int>()
          : builder.head_dim;
  builder.copy({{"final_logit_softcapping", "final_logit_softcapping"}});
}

Json sliding_rope(ConfigBuilder& builder) {
  return {{"rope_type", "default"},
          {"rope_theta", builder.find<double>("rope.freq_base_swa").value_or(1e4)}};
}

// The divisors are 1 for the pairs of channels that rotate, and huge for the rest.
Json read_proportional_rope(ConfigBuilder& builder, int head_dim) {
  Json rope = {{"rope_type", "proportional"},
               {"rope_theta", builder.find<double>("rope.freq_base").value_or(1e6)}};
  const char* name = "rope_freqs.weight";
  if (const auto divisors = builder.values(name)) {
    const auto still = std::ranges::find_if(*divisors, [](float each) { return each != 1; });
    if (std::ssize(*divisors) != head_dim / 2 ||
        std::any_of(still, divisors->end(), [](float each) { return each < 1e20F; })) {
      builder.refuse_values(name);
    }
    // The model rounds the number of pairs down.
    const auto num_pairs = static_cast<double>(still - divisors->begin());
    rope["partial_rotary_factor"] = std::min(1.0, (2 * num_pairs + 0.5) / head_dim);
  }
  return rope;
}

Layout sandwich_layout(const Config& config) {
  Layout layout = plain_layout(config);
  layout.set({{"post_attention_norm", "post_attention_layernorm"},
              {"ffn_norm", "pre_feedforward_layernorm"},
              {"post_ffw_norm", "post_feedforward_layernorm"}});
  return layout;
}

}  // namespace

void read_gemma2(ConfigBuilder& builder) {
  builder.config["model_type"] = "gemma2";
  read_gemma_2_or_3(builder, 46, 1e4);
  builder.copy({{"attn_logit_softcapping", "attn_logit_softcapping"},
                {"attention.sliding_window", "sliding_window"}});
  builder.set_layer_types("sliding_attention",
                          builder.pattern("attention.sliding_window_pattern", 2));
}

void read_gemma3(ConfigBuilder& builder) {
  builder.wrapper = "gemma3";
  Json& config = builder.config;
  config["model_type"] = "gemma3_text";
  read_gemma_2_or_3(builder, 62, 1e6);
  config["rope_parameters"] = {{"full_attention", config["rope_parameters"]},
                               {"sliding_attention", sliding_rope(builder)}};
  const int period = builder.read_window() ? 6 : 1;
  builder.set_layer_types("sliding_attention",
                          builder.pattern("attention.sliding_window_pattern", period));
}

void read_gemma4(ConfigBuilder& builder) {
  builder.wrapper = "gemma4";
  Json& config = builder.config;
  config["model_type"] = "gemma4_text";
  builder.read_biases();
  builder.copy({{"attention.head_count", "num_attention_heads"},
                {"attention.layer_norm_rms_epsilon", "rms_norm_eps"},
                {"attention.sliding_window", "sliding_window"},
                {"final_logit_softcapping", "final_logit_softcapping"}});

  const std::vector<bool> slides = builder.pattern("attention.sliding_window_pattern", 6);
  builder.set_layer_types("sliding_attention", slides);
  const int full_dim = builder.size("attention.key_length", {}, kMaxCount);
  const int sliding_dim = builder.size("attention.key_length_swa", {}, kMaxCount);
  builder.expect("attention.value_length", full_dim);
  builder.expect("rope.dimension_count", full_dim);
  builder.expect("attention.value_length_swa", sliding_dim);
  builder.expect("rope.dimension_count_swa", sliding_dim);
  config["rope_parameters"] = {{"full_attention", read_proportional_rope(builder, full_dim)},
                               {"sliding_attention", sliding_rope(builder)}};
  config["head_dim"] = sliding_dim;
  config["num_key_value_heads"] = builder.same_in_layers("attention.head_count_kv", {}, slides);
  const std::vector<int> num_kv_heads = builder.by_layer("attention.head_count_kv");
  config["per_layer_config"] = Json::object();
  for (int layer = 0; layer < builder.num_layers; ++layer) {
    if (slides[layer]) continue;
    config["per_layer_config"][std::to_string(layer)] = {
        {"head_dim", full_dim}, {"num_key_value_heads", num_kv_heads[layer]}};
    if (builder.layer_has("attn_k.weight", layer) && !builder.layer_has("attn_v.weight", layer)) {
      config["attention_k_eq_v"] = true;
    }
  }

  config["num_kv_shared_layers"] = builder.find<int>("attention.shared_kv_layers").value_or(0);
  const std::vector<int> widths = builder.by_layer("feed_forward_length");
  config["intermediate_size"] = widths.front();
  config["use_double_wide_mlp"] = widths.back() != widths.front();
  const int per_layer_size = builder.find<int>("embedding_length_per_layer_input").value_or(0);
  config["hidden_size_per_layer_input"] = per_layer_size;
  config["vocab_size_per_layer_input"] = Json(config["vocab_size"]);
  // The file does not say. The small models, which have per-layer inputs, read images causally.
  config["use_bidirectional_attention"] = per_layer_size > 0 ? Json() : Json("vision");
  config["enable_moe_block"] = builder.layer_has("ffn_gate_inp.weight");
  builder.copy({{"expert_count", "num_experts"},
                {"expert_used_count", "top_k_experts"},
                {"expert_feed_forward_length", "moe_intermediate_size"}});
}

Layout gemma_layout(const Config& config) {
  Layout layout = sandwich_layout(config);
  add_one_to_norms(layout, "norm");
  return layout;
}

Layout gemma4_layout(const Config& config) {
  Layout layout = sandwich_layout(config);
  layout.outer.insert(layout.outer.end(),
                      {{"per_layer_token_embd", "model.embed_tokens_per_layer"},
                       {"per_layer_model_proj", "model.per_layer_model_projection"},
                       {"per_layer_proj_norm", "model.per_layer_projection_norm"}});
  layout.set({{"inp_gate", "per_layer_input_gate"},
              {"proj", "per_layer_projection"},
              {"post_norm", "post_per_layer_input_norm"},
              {"layer_output_scale.weight", "layer_scalar"},
              {"pre_ffw_norm_2", "pre_feedforward_layernorm_2"},
              {"post_ffw_norm_1", "post_feedforward_layernorm_1"},
              {"post_ffw_norm_2", "post_feedforward_layernorm_2"},
              {"ffn_gate_inp", "router.proj"},
              {"ffn_gate_inp.scale", "router.scale"},
              {"ffn_down_exps.scale", "router.per_expert_scale"},
              {"ffn_gate_exps", "experts.{}.gate_proj"},
              {"ffn_up_exps", "experts.{}.up_proj"},
              {"ffn_down_exps", "experts.{}.down_proj"}});
  return layout;
}

}  // namespace graft::gguf
