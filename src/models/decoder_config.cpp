#include "models/decoder_config.h"

#include <fmt/format.h>

#include "base/text.h"

namespace graft {
namespace {

// Far above any model's, and low enough that products of them fit an int.
constexpr int kMaxWidth = 1 << 24;
constexpr int kMaxCount = 1 << 12;

int read_size(const Config& config, const char* key, int fallback, int most) {
  const int value = config.get(key, fallback);
  if (value >= 1 && value <= most) return value;
  config.fail(key, fmt::format("is {}, but must be from 1 to {}. Correct it.", value, most));
}

HeadShape read_heads(const Config& config, const DecoderDefaults& defaults, int hidden_size) {
  HeadShape heads;
  heads.num_heads = read_size(config, "num_attention_heads", 32, kMaxCount);
  // Null means one for each head in every family, whatever an absent key means.
  const int kv_default = config.contains("num_key_value_heads")
                             ? heads.num_heads
                             : defaults.num_key_value_heads.value_or(heads.num_heads);
  heads.num_kv_heads = read_size(config, "num_key_value_heads", kv_default, kMaxCount);
  if (heads.num_heads % heads.num_kv_heads != 0) {
    config.fail("num_key_value_heads",
                fmt::format("is {}, which does not divide the {} attention heads. Correct it.",
                            heads.num_kv_heads, heads.num_heads));
  }
  heads.head_dim = read_size(config, "head_dim",
                             defaults.head_dim.value_or(hidden_size / heads.num_heads), kMaxCount);
  if (heads.head_dim % 2 != 0) {
    config.fail("head_dim",
                fmt::format("is {}, but RoPE needs an even size. Correct it.", heads.head_dim));
  }
  return heads;
}

}  // namespace

DecoderConfig read_decoder_config(const Config& config, const DecoderDefaults& defaults) {
  DecoderConfig decoder;
  decoder.vocab_size = read_size(config, "vocab_size", defaults.vocab_size, kMaxWidth);
  decoder.hidden_size = read_size(config, "hidden_size", 4096, kMaxWidth);
  decoder.intermediate_size =
      read_size(config, "intermediate_size", defaults.intermediate_size, kMaxWidth);
  decoder.num_layers = read_size(config, "num_hidden_layers", 32, kMaxCount);
  decoder.windows.resize(decoder.num_layers);
  decoder.heads = read_heads(config, defaults, decoder.hidden_size);
  decoder.tie_word_embeddings = config.get("tie_word_embeddings", false);

  const double eps = config.get("rms_norm_eps", 1e-6);
  if (eps < 0 || eps > 1e6)
    config.fail("rms_norm_eps", "must be a small number, not negative. Correct it.");
  decoder.rms_norm_eps = static_cast<float>(eps);

  if (const auto act = config.get<std::string>("hidden_act", "silu");
      act != "silu" && act != "swish") {
    config.fail("hidden_act",
                fmt::format("is '{}', but graft runs this family only with silu. Check "
                            "that model_type is right.",
                            printable(act)));
  }
  const int max_positions =
      read_size(config, "max_position_embeddings", defaults.max_position_embeddings, 1 << 30);
  decoder.rope = read_rope_config(config, decoder.heads.head_dim, max_positions, 10000.0);
  return decoder;
}

std::optional<int> read_sliding_window(const Config& config) {
  if (config.contains("sliding_window") && !config.has("sliding_window")) return std::nullopt;
  return read_size(config, "sliding_window", 4096, 1 << 30);
}

void assign_windows(const Config& config, std::optional<int> window, int first_sliding_layer,
                    DecoderConfig& decoder) {
  const auto types = config.find<std::vector<std::string>>("layer_types");
  if (!types) {
    for (int layer = 0; layer < decoder.num_layers; ++layer) {
      if (layer >= first_sliding_layer) decoder.windows[layer] = window;
    }
    return;
  }
  if (types->size() != decoder.windows.size()) {
    config.fail("layer_types",
                fmt::format("lists {} layers, but there are {}. Correct or remove it.",
                            types->size(), decoder.num_layers));
  }
  for (std::size_t layer = 0; layer < types->size(); ++layer) {
    const std::string& type = (*types)[layer];
    if (type == "sliding_attention" && window) {
      decoder.windows[layer] = window;
    } else if (type != "full_attention") {
      config.fail("layer_types",
                  fmt::format("lists '{}', but only full_attention, and sliding_attention with a "
                              "window switched on, fit this family. Correct it.",
                              printable(type)));
    }
  }
}

}  // namespace graft
