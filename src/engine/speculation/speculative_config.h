#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/speculation/prompt_lookup.h"

namespace graft {

enum class DraftMethod : std::uint8_t { kModel, kMtp, kEagle3 };

// What --speculative-config asks of a draft model or head.
struct NetworkSettings {
  DraftMethod method = DraftMethod::kModel;
  std::filesystem::path model;  // empty for an MTP head in the target's checkpoint
  std::string quantization;
  int num_speculative_tokens = 5;
  int max_model_len = std::numeric_limits<int>::max();  // longer sequences get no drafts
  bool is_adaptive = true;  // whether drafts shrink or stop when they do not pay
  bool is_greedy = false;   // whatever the request's temperature
};

// With neither `lookup` nor `network`, there is no speculation.
struct SpeculativeConfig {
  std::optional<LookupSettings> lookup;
  std::optional<NetworkSettings> network;
  std::vector<std::string> warnings;  // about settings that graft ignores
};

// The warning for an engine that starts without the speculation that was asked for.
std::string without_speculation(std::string_view cause);

// Reads EngineOptions::speculative_config. Throws OptionError.
SpeculativeConfig read_speculative_config(const std::string& text);

}  // namespace graft
