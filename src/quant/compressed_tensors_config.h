#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/pattern.h"
#include "checkpoint/config.h"
#include "quant/scales.h"
#include "quant/weight_reader.h"

namespace graft {

// The `weights` of one entry of config_groups.
struct WeightScheme {
  bool is_float = false;
  int bits = 8;  // 1 to 8 for integers, 4 or 8 for floats
  Block block = Block::tensor();
  bool is_symmetric = true;
  bool has_global_scale = false;
  bool has_group_index = false;

  bool operator==(const WeightScheme&) const = default;
};

// Which scheme a compressed-tensors config gives each module.
class CompressedTensorsConfig {
 public:
  // Throws CheckpointError for sparsity, transforms at run time and unknown formats.
  explicit CompressedTensorsConfig(const Config& config);

  // Follows the library's rule: an exact name, else the first matching regex in sorted order, else
  // the module's class. Failing those, the config's scheme if it has only one, else null.
  [[nodiscard]] const WeightScheme* scheme_of(const ModuleSpec& module) const;

  [[nodiscard]] bool has_fp8_kv_scales() const { return has_fp8_kv_scales_; }

 private:
  void add_group(const Config& groups, const std::string& name);

  std::map<std::string, WeightScheme, std::less<>> by_target_;
  std::vector<std::pair<Pattern, WeightScheme>> by_pattern_;
  std::optional<WeightScheme> only_scheme_;
  bool has_fp8_kv_scales_ = true;
};

}  // namespace graft
