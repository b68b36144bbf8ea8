#include <cmath>
#include <nlohmann/json.hpp>

#include "models/families.h"
#include "models/gemma.h"

namespace graft {
namespace {

// The older rope_scaling is for the full layers alone, and overrides the newer object key by key.
Config full_rope_object(const Config& config) {
  Config object = rope_object_for(config, "full_attention", "{}");
  if (config.is_blank("rope_scaling")) return object;
  const Config scaling = find_rope_object(config);
  return object.keys().empty() ? scaling : object.patched(scaling.json().dump(), "rope_scaling");
}

}  // namespace

DecoderSpec make_gemma3(const FamilyParts& parts) {
  const Config& config = parts.config;
  if (config.get("use_bidirectional_attention", false)) {
    config.fail("use_bidirectional_attention",
                "is true, as in an embedding model, which cannot generate. Use a causal model.");
  }
  DecoderBuilder decoder(parts, kGemmaDefaults);
  set_up_gemma(decoder);
  decoder.spec.has_bidirectional_images = decoder.attention.has_bidirectional_images = true;
  decoder.attention.scale =
      1 / std::sqrt(find_positive(config, "query_pre_attn_scalar").value_or(256.0F));

  const auto read_rope = [&](const Config& object, const RopeDefaults& defaults) {
    return read_rope_config(config, object, decoder.attention.heads.head_dim,
                            decoder.max_position_embeddings, defaults);
  };
  decoder.spec.ropes = {read_rope(full_rope_object(config), {.theta = 1e6}),
                        read_rope(rope_object_for(config, "sliding_attention", "{}"),
                                  {.theta_key = "rope_local_base_freq"})};
  // max_position_embeddings already counts the scaling.
  for (RopeConfig& rope : decoder.spec.ropes) rope.max_positions = decoder.max_position_embeddings;

  const int pattern = read_size(config, "sliding_window_pattern", 6, kMaxCount);
  const auto is_sliding =
      read_layer_types(config, "sliding_attention", all_but_every(pattern, decoder.num_layers));
  for (int index = 0; index < decoder.num_layers; ++index) {
    AttentionConfig attention = decoder.attention;
    if (is_sliding[index]) {
      attention.rope = 1;
      attention.attention_window.window = read_window_size(config, "sliding_window", 4096);
    }
    auto mixer = decoder.self_attn(index, attention);
    decoder.spec.layers.push_back(std::make_unique<GemmaLayer>(
        decoder, index, std::move(mixer),
        decoder.mlp(decoder.layer(index) / "mlp", decoder.intermediate_size)));
  }
  return std::move(decoder.spec);
}

}  // namespace graft
