#include <algorithm>

#include "base/repeatable_math.h"
#include "models/families.h"
#include "models/mixtures.h"

namespace graft {
namespace {

std::vector<bool> read_dense_layers(const Config& config, int num_layers) {
  const auto sparse = config.find<std::vector<int>>("moe_layers");
  if (!sparse) {
    return all_but_every(read_size(config, "interleave_moe_layer_step", 1, kMaxCount), num_layers);
  }
  std::vector<bool> is_dense(num_layers);
  for (int index = 0; index < num_layers; ++index) {
    is_dense[index] = std::ranges::count(*sparse, index) == 0;
  }
  return is_dense;
}

// Layers without RoPE sharpen their attention as a sequence grows.
std::function<float(int position)> read_query_factor(const Config& config) {
  if (config.is_blank("attn_temperature_tuning") && config.contains("attn_temperature_tuning")) {
    return nullptr;
  }
  return [stride = read_size(config, "floor_scale", 8192, kMaxPositions),
          slope = static_cast<float>(config.get("attn_scale", 0.1))](int position) {
    const int num_strides = (position + 1) / stride;
    return 1 + slope * repeatable::log1p(static_cast<float>(num_strides));
  };
}

}  // namespace

DecoderSpec make_llama4(const FamilyParts& parts) {
  const Config& config = parts.config;
  DecoderBuilder decoder(parts, {.vocab_size = 202048,
                                 .hidden_size = 5120,
                                 .intermediate_size = 8192,
                                 .num_hidden_layers = 48,
                                 .num_attention_heads = 40,
                                 .num_key_value_heads = 8,
                                 .head_dim = 128,
                                 .max_position_embeddings = 131072,
                                 .rms_norm_eps = 1e-5});
  decoder.read_rope({.theta = 5e5});
  decoder.read_attention_bias();
  decoder.spec.query_factor = read_query_factor(config);
  const bool has_head_norms = config.get("use_qk_norm", true);
  const HeadOp head_norm = normalize_with(PlainRmsNorm(
      parts.scope.table->backend(), decoder.attention.heads.head_dim, decoder.spec.norm.eps));
  const auto has_rope = read_rope_layers(config, decoder.num_layers);
  const auto chunk = read_window_size(config, "attention_chunk_size", 8192);
  const auto is_chunked = read_layer_types(config, chunk ? "chunked_attention" : "", has_rope);

  ExpertsConfig experts = decoder.experts(read_size(config, "num_local_experts", 16, kMaxCount),
                                          "num_experts_per_tok", 1, decoder.intermediate_size);
  experts.router.score = RouterScore::kSigmoid;
  experts.router.weighs_inputs = true;
  experts.form.order = FusedOrder::kInputsFirst;
  const auto is_dense = read_dense_layers(config, decoder.num_layers);
  const int dense_size = read_size(config, "intermediate_size_mlp", 16384, kMaxWidth);

  for (int index = 0; index < decoder.num_layers; ++index) {
    AttentionBuilder attention = decoder.self_attn(index);
    if (is_chunked[index]) attention.config.attention_window.chunk = chunk;
    if (has_rope[index]) {
      attention.rotate(0, true);
      if (has_head_norms) attention.apply(head_norm);
    } else if (decoder.spec.query_factor) {
      attention.scale_queries();
    }
    const WeightScope mlp = decoder.layer(index) / "feed_forward";
    decoder.add_layer({attention.build(),
                       is_dense[index] ? decoder.mlp(mlp, dense_size)
                                       : make_mixture(mlp, "router", experts,
                                                      decoder.mlp(mlp / "shared_expert",
                                                                  decoder.intermediate_size))});
  }
  return std::move(decoder.spec);
}

}  // namespace graft
