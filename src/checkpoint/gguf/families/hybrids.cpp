// The Granites, and the other families that mix attention with Mamba-2 or convolutions.

#include <fmt/format.h>

#include <cmath>

#include "checkpoint/gguf/architectures.h"
#include "checkpoint/gguf/config_builder.h"

namespace graft::gguf {
namespace {

// A layer with no attention has no KV heads.
std::vector<bool> read_recurrent_layers(ConfigBuilder& builder) {
  std::vector<bool> is_recurrent;
  for (const int heads : builder.by_layer("attention.head_count_kv", 1)) {
    is_recurrent.push_back(heads == 0);
  }
  return is_recurrent;
}

void name_mamba(Layout& layout, const std::string& scope) {
  using enum Rule::Change;
  layout.set({{"ssm_in", scope + ".in_proj"},
              {"ssm_conv1d", scope + ".conv1d", kConvolution},
              {"ssm_dt.bias", scope + ".dt_bias"},
              {"ssm_a", scope + ".A_log", kNegativeExp},
              {"ssm_d", scope + ".D", kFlat},
              {"ssm_norm", scope + ".norm", kFlat},
              {"ssm_out", scope + ".out_proj"}});
}

void read_granite_hybrid(ConfigBuilder& builder, bool has_experts) {
  Json& config = builder.config;
  config["model_type"] = "granitemoehybrid";
  if (!has_experts) config["num_local_experts"] = 0;
  config["shared_intermediate_size"] = Json(config["intermediate_size"]);
  builder.copy({{"expert_shared_feed_forward_length", "shared_intermediate_size"},
                {"ssm.conv_kernel", "mamba_d_conv"},
                {"ssm.state_size", "mamba_d_state"},
                {"ssm.group_count", "mamba_n_groups"},
                {"ssm.time_step_rank", "mamba_n_heads"}});
  config["mamba_expand"] =
      builder.size("ssm.inner_size", builder.hidden_size) / builder.hidden_size;
  config["mamba_conv_bias"] = builder.layer_has("ssm_conv1d.bias");
  config["mamba_proj_bias"] = builder.layer_has("ssm_in.bias");
  // The converter uses this key to say whether there is RoPE.
  const bool has_rope = builder.find<bool>("rope.scaling.finetuned").value_or(true);
  config["position_embedding_type"] = has_rope ? "rope" : "nope";
  builder.set_layer_types("linear_attention", read_recurrent_layers(builder));
}

}  // namespace

// A hybrid with no Mamba layer is written as a plain Granite, but its modules have the hybrid's
// names. It still has the keys of Mamba.
void read_granite(ConfigBuilder& builder) {
  builder.read_decoder();
  builder.read_biases();
  builder.config["attention_multiplier"] = 1 / std::sqrt(builder.head_dim);
  builder.copy({{"attention.scale", "attention_multiplier"},
                {"embedding_scale", "embedding_multiplier"},
                {"residual_scale", "residual_multiplier"},
                {"logit_scale", "logits_scaling"},
                {"expert_count", "num_local_experts"},
                {"expert_used_count", "num_experts_per_tok"}});
  const bool has_experts = builder.find<int>("expert_count").value_or(0) > 0;
  if (builder.find<int>("ssm.inner_size") || builder.layer_has("ffn_up_shexp.weight")) {
    return read_granite_hybrid(builder, has_experts);
  }
  builder.expect("rope.scaling.finetuned", true);
  builder.config["model_type"] = has_experts ? "granitemoe" : "granite";
}

void read_nemotron_h(ConfigBuilder& builder) {
  Json& config = builder.config;
  config["model_type"] = "nemotron_h";
  builder.read_heads();
  builder.read_biases();
  if (builder.layer_has("ffn_up_shexp.bias")) config["mlp_bias"] = true;
  config["intermediate_size"] = builder.same_in_layers("feed_forward_length");
  // The family has no RoPE, and one shared expert.
  builder.ignore(
      {"rope.dimension_count", "rope.freq_base", "rope.scaling.finetuned", "expert_shared_count"});
  builder.copy({{"attention.layer_norm_epsilon", "layer_norm_epsilon"},
                {"attention.layer_norm_rms_epsilon", "layer_norm_epsilon"},
                {"ssm.conv_kernel", "conv_kernel"},
                {"ssm.state_size", "ssm_state_size"},
                {"ssm.group_count", "n_groups"},
                {"expert_shared_feed_forward_length", "moe_shared_expert_intermediate_size"},
                {"moe_latent_size", "moe_latent_size"}});
  const int num_heads = builder.size("ssm.time_step_rank");
  config["mamba_num_heads"] = num_heads;
  config["mamba_head_dim"] = builder.size("ssm.inner_size") / num_heads;
  config["use_conv_bias"] = builder.layer_has("ssm_conv1d.bias");
  config["use_bias"] = builder.layer_has("ssm_in.bias");
  read_grouped_routing(builder);
  std::string pattern;
  for (int layer = 0; layer < builder.num_layers; ++layer) {
    pattern += builder.layer_has("ssm_in.weight", layer)         ? 'M'
               : builder.layer_has("attn_output.weight", layer)  ? '*'
               : builder.layer_has("ffn_gate_inp.weight", layer) ? 'E'
                                                                 : '-';
  }
  config["hybrid_override_pattern"] = pattern;
}

void read_lfm2(ConfigBuilder& builder) {
  Json& config = builder.config;
  builder.read_decoder();
  builder.copy(
      {{"attention.layer_norm_rms_epsilon", "norm_eps"}, {"shortconv.l_cache", "conv_L_cache"}});
  config["conv_bias"] = builder.layer_has("shortconv.conv.bias");
  config["block_auto_adjust_ff_dim"] = false;
  builder.set_layer_types("conv", read_recurrent_layers(builder));
  const bool has_experts = builder.find<int>("expert_count").value_or(0) > 0;
  config["model_type"] = has_experts ? "lfm2_moe" : "lfm2";
  if (!has_experts) return;
  config["num_dense_layers"] = builder.find<int>("leading_dense_block_count").value_or(0);
  config["use_expert_bias"] = builder.layer_has("exp_probs_b.bias");
  builder.copy({{"expert_count", "num_experts"},
                {"expert_used_count", "num_experts_per_tok"},
                {"expert_feed_forward_length", "moe_intermediate_size"},
                {"expert_weights_scale", "routed_scaling_factor"}});
  builder.expect("expert_gating_func", kSigmoidGating);
}

Layout granite_layout(const Config& config) {
  Layout layout = permuted_layout(config);
  name_experts(layout, "block_sparse_moe", "router.layer");
  if (config.find<std::string>("model_type") != "granitemoehybrid") return layout;
  name_mamba(layout, "mamba");
  // The shared MLP is stored as the only one if there are no experts.
  const char* ending = config.find<int>("num_local_experts") == 0 ? "" : "_shexp";
  layout.set({{.stored = fmt::format("ffn_gate{}", ending),
               .name = "shared_mlp.input_linear",
               .joined = fmt::format("ffn_up{}", ending)},
              {fmt::format("ffn_down{}", ending), "shared_mlp.output_linear"}});
  return layout;
}

// The converter permutes q and k, although nothing rotates them.
Layout nemotron_h_layout(const Config& config) {
  Layout layout = permuted_layout(config);
  layout.layers = "backbone.layers";
  layout.outer = {{"token_embd", "backbone.embeddings"},
                  {"output_norm", "backbone.norm_f"},
                  {"output", "lm_head"}};
  for (Rule& rule : layout.inner) {
    if (const std::size_t dot = rule.name.find('.'); dot != std::string::npos) {
      rule.name.replace(0, dot, "mixer");
    }
  }
  layout.set({{"attn_norm", "norm"},
              {"exp_probs_b.bias", "mixer.gate.e_score_correction_bias"},
              {"ffn_latent_down", "mixer.fc1_latent_proj"},
              {"ffn_latent_up", "mixer.fc2_latent_proj"}});
  name_shared_expert(layout, "mixer.shared_experts");
  name_mamba(layout, "mixer");
  return layout;
}

Layout lfm2_layout(const Config& config) {
  Layout layout = plain_layout(config);
  layout.outer = {{"token_embd", "model.embed_tokens"},
                  {"token_embd_norm", "model.embedding_norm"},
                  {"output", "lm_head"}};
  layout.set({{"attn_norm", "operator_norm"},
              {"attn_output", "self_attn.out_proj"},
              {"attn_q_norm", "self_attn.q_layernorm"},
              {"attn_k_norm", "self_attn.k_layernorm"},
              {"shortconv.in_proj", "conv.in_proj"},
              {"shortconv.conv", "conv.conv", Rule::Change::kConvolution},
              {"shortconv.out_proj", "conv.out_proj"},
              {"ffn_norm", "ffn_norm"},
              {"ffn_gate", "feed_forward.w1"},
              {"ffn_up", "feed_forward.w3"},
              {"ffn_down", "feed_forward.w2"},
              {"exp_probs_b.bias", "feed_forward.expert_bias"}});
  name_experts(layout, "feed_forward", "gate");
  return layout;
}

}  // namespace graft::gguf
