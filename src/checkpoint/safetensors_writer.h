#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/stored_tensor.h"

namespace graft {

// The "__metadata__" of a safetensors file.
using Metadata = std::map<std::string, std::string, std::less<>>;

// These replace `file` atomically, or leave it as it was and throw CheckpointError.
void write_file(const std::filesystem::path& file,
                std::span<const std::span<const std::byte>> pieces);
void write_safetensors(const std::filesystem::path& file, std::vector<StoredTensor> tensors,
                       const Metadata& metadata);

// `file` must be one that read_safetensors accepts.
Metadata read_metadata(const FileBytes& file);

}  // namespace graft
