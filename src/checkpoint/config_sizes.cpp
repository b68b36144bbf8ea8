#include "checkpoint/config_sizes.h"

#include <fmt/format.h>

#include <vector>

namespace graft {
namespace {

int checked_size(const Config& config, const char* key, int value, int most) {
  if (value >= 1 && value <= most) return value;
  config.fail(key, fmt::format("is {}, but must be from 1 to {}. Correct it.", value, most));
}

}  // namespace

int read_size(const Config& config, const char* key, std::optional<int> fallback, int most) {
  const int value = fallback ? config.get(key, *fallback) : config.require<int>(key);
  return checked_size(config, key, value, most);
}

int read_square_size(const Config& config, const char* key, int fallback, int most) {
  if (!config.has(key)) return read_size(config, key, fallback, most);
  const auto sides = config.require<std::vector<int>>(key);
  if (sides.empty() || sides.front() != sides.back()) {
    config.fail(key, "must be one size, or two equal ones. Correct it.");
  }
  return checked_size(config, key, sides.front(), most);
}

}  // namespace graft
