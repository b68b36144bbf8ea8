#include "models/settings.h"

#include <fmt/format.h>

#include <algorithm>
#include <string>
#include <utility>

#include "base/text.h"

namespace graft {

std::optional<float> find_positive(const Config& config, const char* key) {
  const auto value = config.find<double>(key);
  if (!value) return std::nullopt;
  if (*value > 0 && *value < 1e30) return static_cast<float>(*value);
  config.fail(key, fmt::format("is {}, but must be above 0. Correct it.", *value));
}

float read_positive(const Config& config, const char* key, double fallback) {
  return find_positive(config, key).value_or(static_cast<float>(config.get(key, fallback)));
}

int read_count(const Config& config, const char* key, int fallback) {
  const int count = config.get(key, fallback);
  if (count >= 0 && count <= kMaxCount) return count;
  config.fail(key, fmt::format("is {}, but must be from 0 to {}. Correct it.", count, kMaxCount));
}

const char* first_key_of(const Config& config, std::initializer_list<const char*> keys) {
  const auto* found = std::ranges::find_if(keys, [&](const char* key) { return config.has(key); });
  return found != keys.end() ? *found : *keys.begin();
}

void require_value(const Config& config, const char* key, std::string_view only) {
  const auto value = config.find<std::string>(key);
  if (!value || *value == only) return;
  config.fail(key, fmt::format("is '{}', but graft computes only '{}' for this family. Check that "
                               "model_type is right.",
                               printable(*value), only));
}

std::optional<int> read_window_size(const Config& config, const char* key,
                                    std::optional<int> fallback) {
  if (!config.has(key) && (config.contains(key) || !fallback)) return std::nullopt;
  return read_size(config, key, fallback, kMaxPositions);
}

const char* layer_types_key(const Config& config) {
  return first_key_of(config, {"layer_types", "layers_block_type"});
}

std::optional<std::vector<std::string>> find_layer_types(const Config& config) {
  auto types = config.find<std::vector<std::string>>(layer_types_key(config));
  if (!types) return std::nullopt;
  for (std::string& type : *types) {
    if (type == "mamba") type = "linear_attention";
    if (type == "attention") type = "full_attention";
  }
  return types;
}

std::vector<bool> read_layer_types(const Config& config, std::string_view other,
                                   std::vector<bool> fallback) {
  const auto types = find_layer_types(config);
  if (!types) return fallback;
  require_one_for_each_layer(config, layer_types_key(config), types->size(),
                             static_cast<int>(fallback.size()));
  std::vector<bool> is_other;
  for (const std::string& type : *types) {
    is_other.push_back(type != "full_attention");
    if (!is_other.back() || (!other.empty() && type == other)) continue;
    config.fail(layer_types_key(config),
                fmt::format("lists '{}', but this family has only {}. Correct it.", printable(type),
                            other.empty() ? "full_attention while its window is switched off"
                                          : fmt::format("full_attention and {}", other)));
  }
  return is_other;
}

std::vector<AttentionWindow> read_windows(const Config& config, std::optional<int> window,
                                          std::vector<bool> slides) {
  std::vector<AttentionWindow> windows;
  for (const bool is_sliding :
       read_layer_types(config, window ? "sliding_attention" : "", std::move(slides))) {
    windows.push_back({is_sliding ? window : std::nullopt});
  }
  return windows;
}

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

std::vector<bool> all_but_every(int interval, int num_layers) {
  std::vector<bool> layers(num_layers, true);
  for (int layer = interval - 1; layer < num_layers; layer += interval) layers[layer] = false;
  return layers;
}

void require_one_for_each_layer(const Config& config, const char* key, std::size_t size,
                                int num_layers) {
  if (size == static_cast<std::size_t>(num_layers)) return;
  config.fail(key, fmt::format("lists {} layers, but there are {}. Correct or remove it.", size,
                               num_layers));
}

}  // namespace graft
