#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/speculation/prompt_lookup.h"

namespace graft {

struct SpeculativeConfig {
  std::optional<LookupSettings> lookup;  // unset: no speculation
  std::vector<std::string> warnings;     // about settings that graft ignores
};

// Reads EngineOptions::speculative_config. Throws OptionError.
SpeculativeConfig read_speculative_config(const std::string& text);

}  // namespace graft
