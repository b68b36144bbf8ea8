#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "base/file_bytes.h"
#include "checkpoint/stored_tensor.h"

namespace graft {

// The tensors of one safetensors file. They tile its data exactly, or CheckpointError is thrown.
std::vector<StoredTensor> read_safetensors(const std::shared_ptr<const FileBytes>& file);

// Maps a model folder's weights: model.safetensors, else the shards that its index lists, else the
// safetensors files that the folder has.
std::vector<StoredTensor> map_model_tensors(const std::filesystem::path& folder);

}  // namespace graft
