#pragma once

#include <string>
#include <utility>
#include <vector>

#include "base/pattern.h"
#include "checkpoint/config.h"

namespace graft {

// What adapter_config.json means for inference. The tensors, not this, say which modules change.
class PeftConfig {
 public:
  // Throws CheckpointError for a field that cannot be honoured.
  explicit PeftConfig(const Config& config);

  // `module` is the module's path when the adapter was trained.
  [[nodiscard]] int rank_of(const std::string& module) const;
  [[nodiscard]] float scale_of(const std::string& module) const;

  [[nodiscard]] const std::vector<std::string>& warnings() const { return warnings_; }

 private:
  // A value for all modules, and exceptions of which the first that matches wins.
  struct PerModule {
    PerModule(const Config& config, const char* key, const char* pattern_key);
    [[nodiscard]] double of(const std::string& module) const;

    double fallback;
    std::vector<std::pair<Pattern, double>> exceptions;
  };

  PerModule rank_;
  PerModule alpha_;
  bool use_rslora_;
  std::vector<std::string> warnings_;
};

}  // namespace graft
