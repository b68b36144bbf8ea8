#pragma once

#include <cstddef>
#include <map>
#include <span>
#include <string_view>

#include "base/file_bytes.h"

namespace graft {

// The members of a zip or zip64 archive, as views of `file`. Like everything that torch.save
// writes, they must be stored and not compressed. Throws CheckpointError.
std::map<std::string_view, std::span<const std::byte>> read_zip(const FileBytes& file);

}  // namespace graft
