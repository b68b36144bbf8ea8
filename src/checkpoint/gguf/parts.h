#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "checkpoint/gguf/file.h"

// A GGUF model is one file, or is split into "<name>-00001-of-00003.gguf" and so on. The first part
// has the metadata. These throw CheckpointError.

namespace graft {

// `path` itself if it is a file or ends in .gguf. For a folder with no weights of another kind, the
// one GGUF model in it. Otherwise nothing.
std::optional<std::filesystem::path> find_gguf_model(const std::filesystem::path& path);

// Every part in order, given any of them.
std::vector<GgufFile> open_gguf_parts(const std::filesystem::path& path);

// The tensors of all the parts.
std::vector<StoredTensor> tensors_of(const std::vector<GgufFile>& parts);

}  // namespace graft
