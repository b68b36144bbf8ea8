// Llama, the families that llama.cpp converts as Llama, and Meta's later ones.

#include <fmt/format.h>

#include <algorithm>

#include "checkpoint/gguf/architectures.h"
#include "checkpoint/gguf/config_builder.h"

namespace graft::gguf {

// Mistral's dense models have Llama's modules, so only a window tells them apart.
void read_llama(ConfigBuilder& builder) {
  builder.read_decoder();
  const bool has_window = builder.read_window().has_value();
  if (builder.find<int>("expert_count").value_or(0) > 0) {
    builder.config["model_type"] = "mixtral";
    builder.copy(
        {{"expert_count", "num_local_experts"}, {"expert_used_count", "num_experts_per_tok"}});
  } else {
    builder.config["model_type"] = has_window ? "mistral" : "llama";
    builder.read_biases();
  }
}

void read_mistral3(ConfigBuilder& builder) {
  builder.wrapper = "mistral3";
  builder.config["model_type"] = "ministral3";
  builder.read_decoder();
  builder.read_window();
  Json& rope = builder.config["rope_parameters"];
  if (const auto weight = builder.find<double>("rope.scaling.yarn_log_multiplier")) {
    rope.update({{"mscale", 1}, {"mscale_all_dim", *weight}});
  }
  if (const auto slope = builder.find<double>("attention.temperature_scale")) {
    rope["llama_4_scaling_beta"] = *slope;
  }
}

void read_smollm3(ConfigBuilder& builder) {
  builder.config["model_type"] = "smollm3";
  builder.read_decoder();
  builder.read_biases();
  const std::vector<bool> has_rope = builder.pattern("attention.rope_pattern", 4);
  builder.config["no_rope_layers"] = std::vector<int>(has_rope.begin(), has_rope.end());
}

void read_llama4(ConfigBuilder& builder) {
  builder.wrapper = "llama4";
  Json& config = builder.config;
  config["model_type"] = "llama4_text";
  builder.read_decoder();
  builder.read_biases();
  config["intermediate_size_mlp"] = Json(config["intermediate_size"]);
  const int num_experts = builder.find<int>("expert_count").value_or(0);
  config["moe_layers"] = Json::array();
  for (int layer = 0; layer < builder.num_layers; ++layer) {
    if (builder.layer_has("ffn_gate_inp.weight", layer)) config["moe_layers"].push_back(layer);
  }
  builder.ignore({"interleave_moe_layer_step", "expert_feed_forward_length", "expert_used_count"});
  if (num_experts > 0) {
    builder.copy({{"expert_count", "num_local_experts"},
                  {"expert_used_count", "num_experts_per_tok"},
                  {"expert_feed_forward_length", "intermediate_size"}});
  }
  // The file does not say. Of the published models, only Maverick has no such norm.
  config["use_qk_norm"] = num_experts != 128;
  // A window of 0 marks a model whose layers are all alike.
  const auto chunk = builder.find<int>("attention.sliding_window");
  config["attention_chunk_size"] = chunk == 0 ? Json() : Json(chunk.value_or(8192));
  const auto has_rope = builder.pattern("attention.rope_pattern", chunk == 0 ? kMaxWidth : 4);
  config["no_rope_layers"] = std::vector<int>(has_rope.begin(), has_rope.end());
  if (chunk == 0) builder.set_layer_types("", std::vector(builder.num_layers, false));
}

void read_muse_glimmer(ConfigBuilder& builder) {
  builder.wrapper = "muse_glimmer";
  Json& config = builder.config;
  config["model_type"] = "muse_glimmer_text";
  builder.read_decoder();
  builder.read_biases();
  builder.read_window();
  builder.copy({{"final_logit_softcapping", "final_logit_softcapping"},
                {"logit_scale", "output_multiplier"},
                {"post_norm_epsilon", "post_norm_eps"}});
  const std::vector<bool> slides = builder.pattern("attention.sliding_window_pattern", 4);
  builder.set_layer_types("sliding_attention", slides);
  const Json theta = config["rope_parameters"]["rope_theta"];
  builder.expect("rope.freq_base_swa", theta);
  for (const bool flag : slides) config["layer_rope_theta"].push_back(flag ? theta : Json(0));

  // The heads' norms have no weights. The converter makes some, to carry the queries' factor.
  std::optional<float> factor;
  for (int layer = 0; layer < builder.num_layers; ++layer) {
    for (const char part : {'q', 'k'}) {
      const std::string name = fmt::format("blk.{}.attn_{}_norm.weight", layer, part);
      const auto gains = builder.values(name);
      if (!gains) continue;
      if (part == 'q' && !factor) factor = gains->front();
      const float expected = part == 'q' ? factor.value_or(1) : 1;
      if (std::ranges::count(*gains, expected) != builder.head_dim) builder.refuse_values(name);
    }
  }
  if (factor) config["qk_scale_factor"] = *factor;
}

Layout llama_layout(const Config& config) {
  Layout layout = permuted_layout(config);
  name_experts(layout, "block_sparse_moe", "gate");
  return layout;
}

Layout llama4_layout(const Config& config) {
  Layout layout = plain_layout(config);
  layout.set({{"ffn_gate", "feed_forward.gate_proj"},
              {"ffn_up", "feed_forward.up_proj"},
              {"ffn_down", "feed_forward.down_proj"}});
  name_experts(layout, "feed_forward", "router");
  name_shared_expert(layout, "feed_forward.shared_expert");
  return layout;
}

Layout muse_glimmer_layout(const Config& config) {
  Layout layout = permuted_layout(config);
  layout.set({{"attn_gate", "self_attn.gate_proj"},
              {"attn_q_norm", "", Rule::Change::kSetting},
              {"attn_k_norm", "", Rule::Change::kSetting},
              {"post_attention_norm", "post_attention_layernorm"},
              {"ffn_norm", "pre_feedforward_layernorm"},
              {"post_ffw_norm", "post_feedforward_layernorm"}});
  add_one_to_norms(layout, "layernorm");
  return layout;
}

}  // namespace graft::gguf
