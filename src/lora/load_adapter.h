#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "graft/channel_scales.h"
#include "lora/lora_adapter.h"

namespace graft {

// Reads a PEFT folder, rebases it if `scales` is not null, and binds each of its tensors to a
// module of `model`. `expert_layout` is EngineOptions::expert_lora_layout. Throws AdapterError.
std::shared_ptr<const LoraAdapter> load_adapter(const std::filesystem::path& folder,
                                                const ModuleTable& model,
                                                std::optional<int> max_rank,
                                                const ChannelScales* scales = nullptr,
                                                std::string_view expert_layout = {});

// See Engine::write_moved_adapter.
std::shared_ptr<const LoraAdapter> write_moved_adapter(const std::filesystem::path& folder,
                                                       const ModuleTable& model,
                                                       const ChannelScales& scales,
                                                       const std::filesystem::path& out,
                                                       const std::string& base_model_name,
                                                       std::string_view expert_layout = {});

// Throws OptionError unless `expert_layout` is empty or names a layout.
void check_expert_layout(std::string_view expert_layout);

}  // namespace graft
