#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <vector>

#include "checkpoint/config.h"
#include "modules/module_table.h"

// LoRA adapters as llama.cpp's convert_lora_to_gguf.py writes them. These throw CheckpointError.

namespace graft {

// What PEFT saved before the conversion.
struct UnconvertedAdapter {
  Config config;  // adapter_config.json
  std::shared_ptr<const FileBytes> file;
  std::vector<StoredTensor> tensors;
};

// `path` itself if it is a file or ends in .gguf. For a folder without PEFT's weights, the one GGUF
// file in it. Otherwise nothing.
std::optional<std::filesystem::path> find_gguf_adapter(const std::filesystem::path& path);

// The file gives no sizes, so `model` decides how its rows were reordered. The model may come from
// any container.
UnconvertedAdapter read_gguf_adapter(const std::filesystem::path& path, const ModuleTable& model);

}  // namespace graft
