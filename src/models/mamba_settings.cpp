#include "models/mamba_settings.h"

#include <fmt/format.h>

#include <limits>
#include <nlohmann/json.hpp>

namespace graft {
namespace {

// NaN if `value` is no number. Python writes an infinity as a bare word, which the parser turns
// into a string, and transformers 5 as {"__float__": "Infinity"}.
float step_limit_of(const Json& value) {
  using Limits = std::numeric_limits<float>;
  const Json& plain = value.is_object() && value.contains("__float__") ? value["__float__"] : value;
  if (plain == "Infinity") return Limits::infinity();
  if (!plain.is_number()) return Limits::quiet_NaN();
  const auto number = plain.get<double>();
  if (number < 0) return 0;  // a step is never negative
  return number > Limits::max() ? Limits::infinity() : static_cast<float>(number);
}

}  // namespace

int read_scan_groups(const Config& config, const char* key, int fallback, int num_heads) {
  const int num_groups = read_size(config, key, fallback, kMaxScanSize);
  if (num_heads % num_groups == 0) return num_groups;
  config.fail(key, fmt::format("is {}, which does not divide the {} Mamba heads. Correct it.",
                               num_groups, num_heads));
}

void read_step_limits(const Config& config, const char* key, Mamba2Config& mamba) {
  if (!config.has(key)) return;
  const Json& limits = config.json()[key];
  if (limits.is_array() && limits.size() == 2) {
    mamba.min_step = step_limit_of(limits[0]);
    mamba.max_step = step_limit_of(limits[1]);
    if (mamba.min_step <= mamba.max_step && mamba.max_step > 0) return;
  }
  config.fail(
      key, "must be a lower limit and a positive upper one, in that order. Correct or remove it.");
}

}  // namespace graft
