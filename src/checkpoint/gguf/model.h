#pragma once

#include <filesystem>
#include <optional>

#include "checkpoint/checkpoint.h"

namespace graft {

// The GGUF model of which `file` is a part. `given` replaces the config that its metadata implies.
// Throws CheckpointError.
Checkpoint open_gguf(const std::filesystem::path& file, const CheckpointSource& source,
                     const std::optional<Config>& given);

}  // namespace graft
