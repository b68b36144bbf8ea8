#include <algorithm>
#include <cmath>

#include "layers/sparse_mlp.h"
#include "models/families.h"

namespace graft {
namespace {

// Despite its name, no_rope_layers has a 1 for each layer that has RoPE.
std::vector<bool> read_rope_layers(const Config& config, int num_layers) {
  if (config.is_blank("no_rope_layers")) {
    return all_but_every(read_size(config, "no_rope_layer_interval", 4, kMaxCount), num_layers);
  }
  auto flags = config.require<std::vector<int>>("no_rope_layers");
  // A model with layers removed may still list all of the original layers.
  if (std::ssize(flags) > num_layers) flags.resize(num_layers);
  require_one_for_each_layer(config, "no_rope_layers", flags.size(), num_layers);
  return {flags.begin(), flags.end()};
}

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
    return 1 + slope * std::log1p(static_cast<float>(num_strides));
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
  AttentionConfig unrotated = decoder.attention;
  unrotated.rope.reset();
  unrotated.scales_queries = decoder.spec.query_factor != nullptr;
  decoder.attention.pairs_neighbours = true;
  if (config.get("use_qk_norm", true)) {
    decoder.attention.qk_norm = AttentionConfig::QkNorm::kPlainAfterRope;
  }
  const auto has_rope = read_rope_layers(config, decoder.num_layers);
  const auto chunk = read_window_size(config, "attention_chunk_size", 8192);
  const auto is_chunked = read_layer_types(config, chunk ? "chunked_attention" : "", has_rope);

  ExpertsConfig experts = decoder.experts(read_size(config, "num_local_experts", 16, kMaxCount),
                                          "num_experts_per_tok", 1, decoder.intermediate_size);
  experts.score = RouterScore::kSigmoid;
  experts.weighs_inputs = true;
  experts.fused_is_transposed = true;
  const SparseMlp::Shared shared{decoder.intermediate_size};
  const auto is_dense = read_dense_layers(config, decoder.num_layers);
  const int dense_size = read_size(config, "intermediate_size_mlp", 16384, kMaxWidth);

  for (int index = 0; index < decoder.num_layers; ++index) {
    AttentionConfig attention = has_rope[index] ? decoder.attention : unrotated;
    if (is_chunked[index]) attention.attention_window.chunk = chunk;
    const WeightScope mlp = decoder.layer(index) / "feed_forward";
    auto mixer = decoder.self_attn(index, attention);
    decoder.add_layer(std::move(mixer), is_dense[index] ? decoder.mlp(mlp, dense_size)
                                                        : std::make_unique<SparseMlp>(
                                                              mlp, "router", experts, shared));
  }
  return std::move(decoder.spec);
}

}  // namespace graft
