#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "base/file_bytes.h"
#include "checkpoint/stored_tensor.h"

namespace graft {

// The tensors of one safetensors file. Throws CheckpointError unless they cover its data section
// exactly, with no gaps or overlaps.
std::vector<StoredTensor> read_safetensors(const std::shared_ptr<const FileBytes>& file);

}  // namespace graft
