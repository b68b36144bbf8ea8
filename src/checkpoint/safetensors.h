#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "base/file_bytes.h"
#include "checkpoint/stored_tensor.h"

namespace graft {

// The tensors of one safetensors file. They tile its data exactly, or CheckpointError is thrown.
std::vector<StoredTensor> read_safetensors(const std::shared_ptr<const FileBytes>& file);

}  // namespace graft
