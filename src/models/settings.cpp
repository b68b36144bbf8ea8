#include "models/settings.h"

#include <fmt/format.h>

#include <string>

#include "base/text.h"

namespace graft {

std::optional<float> find_positive(const Config& config, const char* key) {
  const auto value = config.find<double>(key);
  if (!value) return std::nullopt;
  if (*value > 0 && *value < 1e30) return static_cast<float>(*value);
  config.fail(key, fmt::format("is {}, but must be above 0. Correct it.", *value));
}

std::optional<int> read_window_size(const Config& config, const char* key, int fallback) {
  if (config.contains(key) && !config.has(key)) return std::nullopt;
  return read_size(config, key, fallback, kMaxPositions);
}

std::vector<bool> read_layer_types(const Config& config, std::string_view other,
                                   std::vector<bool> fallback) {
  const auto types = config.find<std::vector<std::string>>("layer_types");
  if (!types) return fallback;
  require_one_for_each_layer(config, "layer_types", types->size(),
                             static_cast<int>(fallback.size()));
  std::vector<bool> is_other;
  for (const std::string& type : *types) {
    is_other.push_back(type != "full_attention");
    if (!is_other.back() || (!other.empty() && type == other)) continue;
    config.fail("layer_types",
                fmt::format("lists '{}', but this family has only {}. Correct it.", printable(type),
                            other.empty() ? "full_attention while its window is switched off"
                                          : fmt::format("full_attention and {}", other)));
  }
  return is_other;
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
