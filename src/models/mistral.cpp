
#include "base/repeatable_math.h"
#include "models/families.h"
#include "models/mixtures.h"

namespace graft {
namespace {

constexpr DecoderDefaults kMistralDefaults = {.vocab_size = 32000,
                                              .intermediate_size = 14336,
                                              .num_key_value_heads = 8,
                                              .max_position_embeddings = 131072};

constexpr RopeDefaults kMinistralRope = {
    .object = R"({"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1,
                  "mscale_all_dim": 1, "original_max_position_embeddings": 16384,
                  "llama_4_scaling_beta": 0.1})"};

// Attention sharpens with each multiple of the original context that a position is past.
std::function<float(int position)> read_ministral_query_factor(const Config& config) {
  const Config rope = find_rope_object(config, kMinistralRope.object);
  const auto slope = static_cast<float>(rope.get("llama_4_scaling_beta", 0.0));
  if (slope == 0) return nullptr;
  const int length = read_size(rope, "original_max_position_embeddings", {}, kMaxPositions);
  return [=](int position) {
    const int num_lengths = position / length;
    return 1 + slope * repeatable::log1p(static_cast<float>(num_lengths));
  };
}

}  // namespace

DecoderSpec make_mistral(const FamilyParts& parts) {
  DecoderBuilder decoder(parts, kMistralDefaults);
  decoder.read_rope();
  const auto window = read_window_size(parts.config, "sliding_window", 4096);
  const auto windows = read_windows(parts.config, window, std::vector(decoder.num_layers, true));
  for (int index = 0; index < decoder.num_layers; ++index) {
    decoder.attention.attention_window = windows[index];
    decoder.add_layer({decoder.self_attn(index).rotate().build(), decoder.mlp(index)});
  }
  return std::move(decoder.spec);
}

DecoderSpec make_ministral3(const FamilyParts& parts) {
  DecoderBuilder decoder(parts, {.vocab_size = 131072,
                                 .intermediate_size = 14336,
                                 .num_hidden_layers = 34,
                                 .num_key_value_heads = 8,
                                 .head_dim = 128,
                                 .max_position_embeddings = 262144,
                                 .rms_norm_eps = 1e-5});
  decoder.read_rope(kMinistralRope);
  decoder.spec.query_factor = read_ministral_query_factor(parts.config);
  decoder.attention.attention_window.window = read_window_size(parts.config, "sliding_window");
  for (int index = 0; index < decoder.num_layers; ++index) {
    AttentionBuilder attention = decoder.self_attn(index).rotate();
    if (decoder.spec.query_factor) attention.scale_queries();
    decoder.add_layer({attention.build(), decoder.mlp(index)});
  }
  return std::move(decoder.spec);
}

DecoderSpec make_mixtral(const FamilyParts& parts) {
  const Config& config = parts.config;
  DecoderDefaults defaults = kMistralDefaults;
  defaults.rms_norm_eps = 1e-5;
  DecoderBuilder decoder(parts, defaults);
  decoder.read_rope({.theta = 1e6});
  decoder.attention.attention_window.window = read_window_size(config, "sliding_window");
  const char* count_key = first_key_of(config, {"num_local_experts", "num_experts"});
  const ExpertsConfig experts =
      decoder.experts(read_size(config, count_key, 8, kMaxCount), "num_experts_per_tok", 2,
                      decoder.intermediate_size);
  for (int index = 0; index < decoder.num_layers; ++index) {
    const WeightScope mlp = decoder.layer(index).first_of({"block_sparse_moe", "mlp"});
    decoder.add_layer(
        {decoder.self_attn(index).rotate().build(), make_mixture(mlp, "gate", experts)});
  }
  return std::move(decoder.spec);
}

}  // namespace graft
