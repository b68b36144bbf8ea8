#include "models/decoder_builder.h"

#include <fmt/format.h>

#include <utility>

#include "layers/activation.h"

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
      num_layers(read_size(family.config, defaults.keys.num_hidden_layers,
                           defaults.num_hidden_layers, kMaxCount)),
      max_position_embeddings(read_size(family.config, defaults.keys.max_position_embeddings,
                                        defaults.max_position_embeddings, kMaxPositions)),
      activation(
          defaults.keys.activation == nullptr
              ? Activation::kSilu
              : read_activation(family.config, defaults.keys.activation, defaults.activation)) {
  const Config& config = parts.config;
  spec.vocab_size = read_size(config, "vocab_size", defaults.vocab_size, kMaxWidth);
  spec.hidden_size = read_size(config, defaults.keys.hidden_size, defaults.hidden_size, kMaxWidth);
  if (defaults.intermediate_size) {
    intermediate_size =
        read_size(config, "intermediate_size", defaults.intermediate_size, kMaxWidth);
  }
  const double eps = config.get(defaults.keys.norm_eps, defaults.rms_norm_eps);
  if (eps < 0 || eps > 1e6) {
    config.fail(defaults.keys.norm_eps, "must be a small number, not negative. Correct it.");
  }
  spec.norm = {static_cast<float>(eps), defaults.norm_kind};
  spec.max_positions = max_position_embeddings;
  layer_form = {spec.hidden_size, spec.norm};

  const int num_heads =
      read_size(config, defaults.keys.num_attention_heads, defaults.num_attention_heads, kMaxCount);
  // Null means num_heads in every family. Only an absent key takes the family's default.
  const int num_kv_heads = config.contains("num_key_value_heads")
                               ? num_heads
                               : defaults.num_key_value_heads.value_or(num_heads);
  attention.heads = read_heads(
      config, {num_heads, num_kv_heads, defaults.head_dim.value_or(spec.hidden_size / num_heads)});
  spec.is_bidirectional = attention.is_bidirectional =
      !config.find<bool>("is_causal").value_or(true);
}

void DecoderBuilder::read_attention_bias(bool fallback) {
  qkv_bias = o_bias = parts.config.get("attention_bias", fallback);
}

RopeConfig DecoderBuilder::rope_from(const Config& object, const RopeDefaults& defaults) const {
  return read_rope_config(parts.config, object, attention.heads.head_dim, max_position_embeddings,
                          defaults, parts.max_model_len);
}

void DecoderBuilder::read_rope(const RopeDefaults& defaults) {
  spec.ropes = {rope_from(find_rope_object(parts.config, defaults.object), defaults)};
}

void DecoderBuilder::read_full_and_sliding_ropes(const RopeDefaults& full,
                                                 const RopeDefaults& sliding) {
  spec.ropes = {rope_from(full_rope_object(parts.config), full),
                rope_from(rope_object_for(parts.config, "sliding_attention"), sliding)};
}

ExpertsConfig DecoderBuilder::experts(int num_experts, const char* picks_key,
                                      std::optional<int> default_picks, int width) const {
  return {.form = {num_experts, spec.hidden_size, width},
          .router = {read_size(parts.config, picks_key, default_picks, num_experts)},
          .gating = {activation}};
}

AttentionBuilder DecoderBuilder::self_attn(int index, const char* name) const {
  return {layer(index) / name, parts.cache_plan, spec.hidden_size, attention, qkv_bias, o_bias};
}

std::unique_ptr<FeedForward> DecoderBuilder::mlp(const WeightScope& scope, int width,
                                                 bool has_bias) const {
  return std::make_unique<GatedMlp>(scope, spec.hidden_size, width, has_bias, activation,
                                    mlp_names);
}

void DecoderBuilder::add_layer(LayerBlocks blocks) {
  spec.layers.push_back(std::make_unique<DecoderLayer>(layer(static_cast<int>(spec.layers.size())),
                                                       layer_form, std::move(blocks)));
}

}  // namespace graft
