#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include "lora/lora_adapter.h"

namespace graft {

// Reads a PEFT folder and binds each of its tensors to a module of `model`. Throws AdapterError.
std::shared_ptr<const LoraAdapter> load_adapter(const std::filesystem::path& folder,
                                                const ModuleTable& model,
                                                std::optional<int> max_rank);

}  // namespace graft
