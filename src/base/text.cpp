#include "base/text.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

namespace graft {

std::string to_lower(std::string_view text) {
  std::string lower(text);
  std::ranges::transform(lower, lower.begin(), [](char c) {
    return c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  });
  return lower;
}

std::string format_bytes(std::size_t bytes) {
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB"};
  if (bytes < 1024) return fmt::format("{} bytes", bytes);
  double value = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kUnits.size(); ++unit) value /= 1024;
  return fmt::format("{:.2f} {}", value, kUnits.at(unit));
}

std::string printable(std::string_view text) {
  constexpr std::size_t kMaxBytes = 200;
  const std::string quoted = fmt::format("{:?}", text.substr(0, kMaxBytes));
  std::string shown;
  for (std::size_t i = 1; i + 1 < quoted.size(); ++i) {
    const bool is_harmless_escape =
        quoted[i] == '\\' && (quoted[i + 1] == '"' || quoted[i + 1] == '\\');
    shown += quoted[is_harmless_escape ? ++i : i];
  }
  return text.size() > kMaxBytes ? shown + "..." : shown;
}

}  // namespace graft
