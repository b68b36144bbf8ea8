#include "models/decoder_builder.h"

#include <fmt/format.h>

#include <utility>

#include "layers/activation.h"
#include "layers/gated_mlp.h"

namespace graft {

void require_sound_heads(const Config& config, const HeadShape& heads, const char* kv_heads_key,
                         const char* head_dim_key) {
  if (heads.num_heads % heads.num_kv_heads != 0) {
    config.fail(kv_heads_key,
                fmt::format("is {}, which does not divide the {} attention heads. Correct it.",
                            heads.num_kv_heads, heads.num_heads));
  }
  if (heads.head_dim % 2 != 0) {
    config.fail(head_dim_key,
                fmt::format("is {}, but RoPE needs an even size. Correct it.", heads.head_dim));
  }
}

HeadShape read_heads(const Config& config, const HeadShape& defaults) {
  const HeadShape heads{defaults.num_heads,
                        read_size(config, "num_key_value_heads", defaults.num_kv_heads, kMaxCount),
                        read_size(config, "head_dim", defaults.head_dim, kMaxCount)};
  require_sound_heads(config, heads, "num_key_value_heads", "head_dim");
  return heads;
}

DecoderBuilder::DecoderBuilder(const FamilyParts& family, const DecoderDefaults& defaults)
    : parts(family),
      num_layers(
          read_size(family.config, "num_hidden_layers", defaults.num_hidden_layers, kMaxCount)),
      max_position_embeddings(read_size(family.config, "max_position_embeddings",
                                        defaults.max_position_embeddings, kMaxPositions)),
      activation(read_activation(family.config, defaults.activation_key, defaults.activation)) {
  const Config& config = parts.config;
  spec.vocab_size = read_size(config, "vocab_size", defaults.vocab_size, kMaxWidth);
  spec.hidden_size = read_size(config, "hidden_size", defaults.hidden_size, kMaxWidth);
  if (defaults.intermediate_size) {
    intermediate_size =
        read_size(config, "intermediate_size", defaults.intermediate_size, kMaxWidth);
  }
  const double eps = config.get("rms_norm_eps", defaults.rms_norm_eps);
  if (eps < 0 || eps > 1e6) {
    config.fail("rms_norm_eps", "must be a small number, not negative. Correct it.");
  }
  spec.norm = {static_cast<float>(eps), defaults.norms_add_one};

  const int num_heads =
      read_size(config, "num_attention_heads", defaults.num_attention_heads, kMaxCount);
  // Null means num_heads in every family. Only an absent key takes the family's default.
  const int num_kv_heads = config.contains("num_key_value_heads")
                               ? num_heads
                               : defaults.num_key_value_heads.value_or(num_heads);
  attention.hidden_size = spec.hidden_size;
  attention.norm = spec.norm;
  attention.heads = read_heads(
      config, {num_heads, num_kv_heads, defaults.head_dim.value_or(spec.hidden_size / num_heads)});
}

void DecoderBuilder::read_attention_bias() {
  attention.qkv_bias = attention.o_bias = parts.config.get("attention_bias", false);
}

void DecoderBuilder::read_rope(const RopeDefaults& defaults) {
  spec.ropes = {read_rope_config(parts.config, find_rope_object(parts.config),
                                 attention.heads.head_dim, max_position_embeddings, defaults)};
}

ExpertsConfig DecoderBuilder::experts(int num_experts, const char* picks_key,
                                      std::optional<int> default_picks, int width) const {
  return {.num_experts = num_experts,
          .num_picks = read_size(parts.config, picks_key, default_picks, num_experts),
          .hidden_size = spec.hidden_size,
          .intermediate_size = width,
          .activation = activation};
}

std::unique_ptr<SelfAttention> DecoderBuilder::self_attn(int index,
                                                         const AttentionConfig& config) const {
  return std::make_unique<SelfAttention>(layer(index) / "self_attn", config, *parts.cache_plan);
}

std::unique_ptr<FeedForward> DecoderBuilder::mlp(const WeightScope& scope, int width,
                                                 bool has_bias) const {
  return std::make_unique<GatedMlp>(scope, spec.hidden_size, width, has_bias, activation);
}

void DecoderBuilder::add_layer(std::unique_ptr<TokenMixer> mixer,
                               std::unique_ptr<FeedForward> feed_forward) {
  spec.layers.push_back(std::make_unique<DecoderLayer>(layer(static_cast<int>(spec.layers.size())),
                                                       spec.hidden_size, spec.norm,
                                                       std::move(mixer), std::move(feed_forward)));
}

void DecoderBuilder::add_dense_layers(bool mlp_bias, std::optional<int> window,
                                      const std::vector<bool>& is_sliding) {
  for (int index = 0; index < num_layers; ++index) {
    AttentionConfig config = attention;
    if (window && is_sliding[index]) config.attention_window.window = window;
    auto mixer = self_attn(index, config);
    add_layer(std::move(mixer), mlp(layer(index) / "mlp", intermediate_size, mlp_bias));
  }
}

}  // namespace graft
