// gpt-oss, and the mixtures with DeepSeek's router.

#include "checkpoint/gguf/architectures.h"
#include "checkpoint/gguf/config_builder.h"

namespace graft::gguf {
namespace {

Layout grouped_layout(const Config& config) {
  Layout layout = plain_layout(config);
  layout.set({{"exp_probs_b.bias", "mlp.gate.e_score_correction_bias"}});
  name_shared_expert(layout, "mlp.shared_experts");
  return layout;
}

void read_grouped_mlps(ConfigBuilder& builder) {
  read_grouped_routing(builder);
  builder.config["first_k_dense_replace"] =
      builder.find<int>("leading_dense_block_count").value_or(0);
  builder.config["n_shared_experts"] = builder.find<int>("expert_shared_count").value_or(0);
}

}  // namespace

void read_grouped_routing(ConfigBuilder& builder) {
  builder.config.update(
      {{"n_group", 1}, {"topk_group", 1}, {"routed_scaling_factor", 1}, {"norm_topk_prob", false}});
  builder.copy({{"expert_count", "n_routed_experts"},
                {"expert_used_count", "num_experts_per_tok"},
                {"expert_feed_forward_length", "moe_intermediate_size"},
                {"expert_group_count", "n_group"},
                {"expert_group_used_count", "topk_group"},
                {"expert_weights_scale", "routed_scaling_factor"},
                {"expert_weights_norm", "norm_topk_prob"}});
  builder.expect("expert_gating_func", kSigmoidGating);
}

void read_gpt_oss(ConfigBuilder& builder) {
  builder.config["model_type"] = "gpt_oss";
  builder.read_decoder();
  builder.config["attention_bias"] = builder.layer_has("attn_output.bias");
  // Older converters left the key out.
  builder.config["rope_parameters"].emplace("truncate", false);
  builder.copy({{"attention.sliding_window", "sliding_window"},
                {"expert_count", "num_local_experts"},
                {"expert_used_count", "num_experts_per_tok"},
                {"expert_feed_forward_length", "intermediate_size"}});
  builder.set_layer_types("sliding_attention",
                          builder.pattern("attention.sliding_window_pattern", 2));
}

void read_glm4_moe(ConfigBuilder& builder) {
  builder.config["model_type"] = "glm4_moe";
  builder.read_decoder();
  builder.read_biases();
  builder.config["rope_parameters"].emplace("partial_rotary_factor", 1);
  builder.config["use_qk_norm"] = builder.layer_has("attn_q_norm.weight");
  read_grouped_mlps(builder);
}

void read_deepseek(ConfigBuilder& builder) {
  Json& config = builder.config;
  config["model_type"] = "deepseek_v3";
  // DeepSeek-V2 shares the architecture. Its router has a softmax and no bias.
  if (builder.layer_has("ffn_gate_inp.weight") && !builder.layer_has("exp_probs_b.bias")) {
    builder.refuse("expert_gating_func");
  }
  builder.copy({{"attention.head_count", "num_attention_heads"},
                {"attention.head_count", "num_key_value_heads"},
                {"attention.layer_norm_rms_epsilon", "rms_norm_eps"},
                {"attention.kv_lora_rank", "kv_lora_rank"},
                {"feed_forward_length", "intermediate_size"}});
  const int query_rank = builder.find<int>("attention.q_lora_rank").value_or(0);
  config["q_lora_rank"] = query_rank != 0 ? Json(query_rank) : Json();
  config["attention_bias"] = builder.layer_has("attn_output.bias");
  // Where the "_mla" keys exist, the plain ones describe llama.cpp's cache.
  builder.ignore({"attention.head_count_kv"});
  const int key_dim =
      builder.size("attention.key_length_mla", builder.size("attention.key_length"));
  config["v_head_dim"] =
      builder.size("attention.value_length_mla", builder.size("attention.value_length"));
  builder.head_dim = builder.size("rope.dimension_count", {}, kMaxCount);
  config["qk_rope_head_dim"] = builder.head_dim;
  config["qk_nope_head_dim"] = key_dim - builder.head_dim;
  builder.read_rope();
  // The file has a tenth of mscale_all_dim. In every published model, mscale equals it.
  if (const auto tenth = builder.find<double>("rope.scaling.yarn_log_multiplier")) {
    config["rope_parameters"].update({{"mscale", 10 * *tenth}, {"mscale_all_dim", 10 * *tenth}});
  }
  read_grouped_mlps(builder);
  // Older converters wrote no groups. These are DeepSeek-V3's; Kimi has one group.
  if (!builder.find<int>("expert_group_count") && builder.find<int>("expert_count") == 256) {
    config.update({{"n_group", 8}, {"topk_group", 4}});
  }
}

Layout gpt_oss_layout(const Config& config) {
  Layout layout = plain_layout(config);
  layout.set({{"post_attention_norm", "post_attention_layernorm"},
              {"attn_sinks.weight", "self_attn.sinks"}});
  name_experts(layout, "mlp", "router");
  return layout;
}

Layout glm4_moe_layout(const Config& config) {
  Layout layout = grouped_layout(config);
  layout.set({{"post_attention_norm", "post_attention_layernorm"}});
  return layout;
}

Layout deepseek_layout(const Config& config) {
  const MakeOrder by_head = parts_by_head(read_size(config, "num_attention_heads", 128, kMaxCount),
                                          {read_size(config, "qk_nope_head_dim", 128, kMaxCount),
                                           read_size(config, "v_head_dim", 128, kMaxCount)});
  Layout layout = grouped_layout(config);
  // Older converters kept kv_b_proj whole.
  layout.set({{"attn_q_a", "self_attn.q_a_proj"},
              {"attn_q_a_norm", "self_attn.q_a_layernorm"},
              {"attn_q_b", "self_attn.q_b_proj"},
              {"attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"},
              {"attn_kv_a_norm", "self_attn.kv_a_layernorm"},
              {"attn_kv_b", "self_attn.kv_b_proj"},
              {.stored = "attn_k_b",
               .name = "self_attn.kv_b_proj",
               .change = Rule::Change::kKeysByHead,
               .rows = by_head,
               .joined = "attn_v_b"}});
  return layout;
}

}  // namespace graft::gguf
