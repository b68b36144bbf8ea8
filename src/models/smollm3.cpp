#include "models/families.h"

namespace graft {

DecoderSpec make_smollm3(const FamilyParts& parts) {
  const Config& config = parts.config;
  DecoderBuilder decoder(parts, {.vocab_size = 128256,
                                 .hidden_size = 2048,
                                 .intermediate_size = 11008,
                                 .num_hidden_layers = 36,
                                 .num_attention_heads = 16,
                                 .num_key_value_heads = 4,
                                 .max_position_embeddings = 32768});
  decoder.read_rope({.theta = 2e6});
  decoder.read_attention_bias();
  const bool mlp_bias = config.get("mlp_bias", false);
  const auto has_rope = read_rope_layers(config, decoder.num_layers);
  // Unless layer_types says otherwise, the layers without RoPE are those that slide.
  auto slides = has_rope;
  slides.flip();
  const bool has_window = config.get("use_sliding_window", false);
  const auto windows = read_windows(
      config, has_window ? read_window_size(config, "sliding_window") : std::nullopt, slides);

  for (int index = 0; index < decoder.num_layers; ++index) {
    decoder.attention.attention_window = windows[index];
    AttentionBuilder attention = decoder.self_attn(index);
    if (has_rope[index]) attention.rotate();
    decoder.add_layer({attention.build(), decoder.mlp(index, mlp_bias)});
  }
  return std::move(decoder.spec);
}

}  // namespace graft
