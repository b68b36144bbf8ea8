#include "models/gemma.h"

#include <cmath>

#include "models/families.h"

namespace graft {
namespace {

void set_up_gemma_2_or_3(DecoderBuilder& decoder) {
  const Config& config = decoder.parts.config;
  set_up_gemma(decoder);
  decoder.attention.scale =
      1 / std::sqrt(find_positive(config, "query_pre_attn_scalar").value_or(256.0F));
}

}  // namespace

void set_up_gemma(DecoderBuilder& decoder) {
  decoder.read_attention_bias();
  decoder.layer_form.use_sandwich_norms();
  decoder.spec.embedding_scale = static_cast<float>(std::sqrt(decoder.spec.hidden_size));
  decoder.spec.logit_transform.cap = find_positive(decoder.parts.config, "final_logit_softcapping");
}

DecoderSpec make_gemma2(const FamilyParts& parts) {
  const Config& config = parts.config;
  DecoderDefaults defaults = kGemmaDefaults;
  defaults.vocab_size = 256000;
  defaults.max_position_embeddings = 8192;
  DecoderBuilder decoder(parts, defaults);
  if (config.get("use_bidirectional_attention", false)) {
    config.fail("use_bidirectional_attention",
                "is true, but graft runs only Gemma 3 that way. Use a causal model.");
  }
  set_up_gemma_2_or_3(decoder);
  decoder.read_rope();
  // A cap is off only if its key is null.
  const auto read_cap = [&](const char* key, double fallback) {
    return config.contains(key) ? find_positive(config, key) : read_positive(config, key, fallback);
  };
  decoder.spec.logit_transform.cap = read_cap("final_logit_softcapping", 30);
  decoder.attention.score_cap = read_cap("attn_logit_softcapping", 50);
  const auto windows = read_windows(config, read_window_size(config, "sliding_window", 4096),
                                    all_but_every(2, decoder.num_layers));
  for (int index = 0; index < decoder.num_layers; ++index) {
    decoder.attention.attention_window = windows[index];
    decoder.add_layer({decoder.self_attn(index).rotate().build(), decoder.mlp(index)});
  }
  return std::move(decoder.spec);
}

DecoderSpec make_gemma3(const FamilyParts& parts) {
  const Config& config = parts.config;
  DecoderBuilder decoder(parts, kGemmaDefaults);
  set_up_gemma_2_or_3(decoder);
  const bool looks_ahead = config.get("use_bidirectional_attention", false);  // EmbeddingGemma
  if (looks_ahead) decoder.spec.is_bidirectional = decoder.attention.is_bidirectional = true;
  decoder.spec.has_bidirectional_images = decoder.attention.has_bidirectional_images = true;
  decoder.read_full_and_sliding_ropes({.theta = 1e6}, {.theta_key = "rope_local_base_freq"});
  // max_position_embeddings already counts the scaling.
  for (RopeConfig& rope : decoder.spec.ropes) rope.max_positions = decoder.max_position_embeddings;

  const int pattern = read_size(config, "sliding_window_pattern", 6, kMaxCount);
  const auto is_sliding =
      read_layer_types(config, "sliding_attention", all_but_every(pattern, decoder.num_layers));
  for (int index = 0; index < decoder.num_layers; ++index) {
    AttentionBuilder attention = decoder.self_attn(index).normalize_heads(decoder.spec.norm);
    if (is_sliding[index]) {
      std::optional<int>& window = attention.config.attention_window.window;
      window = read_window_size(config, "sliding_window", 4096);
      if (window && looks_ahead) *window /= 2;  // the config counts both sides
    }
    decoder.add_layer({attention.rotate(is_sliding[index] ? 1 : 0).build(), decoder.mlp(index)});
  }
  return std::move(decoder.spec);
}

}  // namespace graft
