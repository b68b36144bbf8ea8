#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/config.h"

namespace graft {

// Under this name, SideConfigs::made may say how a model pools, with the keys of --pooler-config.
inline constexpr std::string_view kMadePoolerConfig = "pooler_config";

// The JSON files that go with a config.json, such as generation_config.json.
struct SideConfigs {
  std::filesystem::path folder;  // may be empty
  // Stand-ins for files that the folder lacks, which a container makes from its own metadata.
  std::map<std::string, Config, std::less<>> made;

  // Throws CheckpointError if the file is there but broken.
  [[nodiscard]] std::optional<Config> find(std::string_view file_name) const {
    if (!folder.empty()) {
      if (auto stored = Config::read_if_present(folder / file_name)) return stored;
    }
    const auto found = made.find(file_name);
    return found == made.end() ? std::nullopt : std::optional(found->second);
  }
};

}  // namespace graft
