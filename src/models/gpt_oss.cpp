#include "layers/sparse_mlp.h"
#include "models/families.h"

namespace graft {
namespace {

ExpertsConfig read_gpt_oss_experts(const DecoderBuilder& decoder) {
  const Config& config = decoder.parts.config;
  const char* count_key = first_key_of(config, {"num_local_experts", "num_experts"});
  ExpertsConfig experts = decoder.experts(read_size(config, count_key, 128, kMaxCount),
                                          "num_experts_per_tok", 4, decoder.intermediate_size);
  experts.form.gate_up = GateUp::kInterleaved;
  experts.form.order = FusedOrder::kDeclaredInputsFirst;
  experts.form.has_bias = true;
  if (read_positive(config, "swiglu_alpha", 1.702) != 1.702F) {
    config.fail("swiglu_alpha", "is not 1.702, the only value that graft computes. Correct it.");
  }
  experts.gating = {Activation::kQuickGelu, read_positive(config, "swiglu_limit", 7), 1.0F};
  return experts;
}

}  // namespace

DecoderSpec make_gpt_oss(const FamilyParts& parts) {
  const Config& config = parts.config;
  DecoderBuilder decoder(parts, {.vocab_size = 201088,
                                 .hidden_size = 2880,
                                 .intermediate_size = 2880,
                                 .num_hidden_layers = 36,
                                 .num_attention_heads = 64,
                                 .num_key_value_heads = 8,
                                 .head_dim = 64,
                                 .max_position_embeddings = 131072,
                                 .rms_norm_eps = 1e-5,
                                 .keys = {.activation = nullptr}});
  decoder.read_rope(
      {.theta = 1.5e5, .object = R"({"rope_type": "yarn", "factor": 32, "truncate": false,
                                   "original_max_position_embeddings": 4096})"});
  decoder.read_attention_bias(true);
  const auto windows = read_windows(config, read_window_size(config, "sliding_window", 128),
                                    all_but_every(2, decoder.num_layers));
  const ExpertsConfig experts = read_gpt_oss_experts(decoder);

  for (int index = 0; index < decoder.num_layers; ++index) {
    decoder.attention.attention_window = windows[index];
    AttentionBuilder attention = decoder.self_attn(index).rotate();
    attention.sinks.emplace(attention.scope / "sinks", Shape{decoder.attention.heads.num_heads});
    auto mixer = attention.build();
    const WeightScope mlp = decoder.layer(index) / "mlp";
    const Router router(mlp.first_of({"router.linear", "router"}), experts, true);
    decoder.add_layer(
        {std::move(mixer), std::make_unique<SparseMlp>(router, Experts(mlp / "experts", experts))});
  }
  return std::move(decoder.spec);
}

}  // namespace graft
