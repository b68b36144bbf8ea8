#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/pattern.h"
#include "checkpoint/config.h"

namespace graft {

// The inference settings in adapter_config.json. The file's tensors, not this config, decide which
// modules change. A `module` argument is the module's path in the model that was trained. Every
// failure is a CheckpointError.
class PeftConfig {
 public:
  // Fails on a field that cannot be honoured.
  explicit PeftConfig(const Config& config);

  [[nodiscard]] const Config& fields() const { return fields_; }
  [[nodiscard]] bool is_set(std::string_view flag) const {
    return fields_.find<bool>(flag).value_or(false);
  }
  // Empty if the field is not a string.
  [[nodiscard]] std::string text_of(std::string_view field) const;

  [[nodiscard]] int rank_of(const std::string& module) const;
  [[nodiscard]] float scale_of(const std::string& module) const;

  // Whether modules_to_save makes PEFT train a copy of the module or of one of its ancestors.
  [[nodiscard]] bool copies(std::string_view module) const;
  // Whether target_parameters lists the parameter, by its full name or a dotted suffix of it.
  [[nodiscard]] bool targets_parameter(std::string_view parameter) const;
  [[nodiscard]] const std::set<std::string, std::less<>>& target_parameters() const {
    return target_parameters_;
  }
  // The tokens whose rows are trained in a module. A bare list is for the input embedding.
  [[nodiscard]] std::optional<std::vector<int>> trained_tokens(std::string_view module,
                                                               bool is_embedding) const;
  // Into how many blocks BD-LoRA cuts a module's A or B; 1 if it does not.
  [[nodiscard]] int num_blocks_of_a(std::string_view module) const;
  [[nodiscard]] int num_blocks_of_b(std::string_view module) const;
  // Empty unless this is an aLoRA.
  [[nodiscard]] std::vector<int> invocation_tokens() const;

  // A sentence for each field that is set and that graft does not know.
  [[nodiscard]] std::vector<std::string> warnings() const;

 private:
  // A default value, with per-module overrides (rank_pattern, alpha_pattern). The first match wins.
  struct PerModule {
    PerModule(const Config& config, const char* key, const char* pattern_key);
    [[nodiscard]] double of(const std::string& module) const;

    double fallback;
    std::vector<double> values;  // of the overrides, in file order
    // Each override's index in `values`. A config may list every expert, so names go in a map.
    std::map<std::string, std::size_t, std::less<>> names;
    std::vector<std::pair<Pattern, std::size_t>> patterns;
  };

  [[nodiscard]] int num_blocks(std::string_view module, std::string_view list) const;

  Config fields_;
  PerModule rank_;
  PerModule alpha_;
  std::set<std::string, std::less<>> target_parameters_;
};

}  // namespace graft
