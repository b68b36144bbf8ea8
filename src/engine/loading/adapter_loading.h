#pragma once

#include <filesystem>
#include <functional>
#include <memory>

#include "graft/engine.h"
#include "lora/lora_adapter.h"

namespace graft {

using AdapterLoad = std::function<std::shared_ptr<const LoraAdapter>()>;

// Stands for the folder in errors about a mix.
inline constexpr const char* kMixSubject = "The mix";

// Calls `load`, which reads `folder`, and turns a GPU's errors into those of Engine::load_adapter.
std::shared_ptr<const LoraAdapter> load_with_gpu_errors(const std::filesystem::path& folder,
                                                        const AdapterLoad& load);

// Loads an adapter under an engine's options. Throws as Engine::load_adapter does.
std::shared_ptr<const LoraAdapter> load_adapter_for(const EngineOptions& options,
                                                    const ModuleTable& modules,
                                                    const std::filesystem::path& folder,
                                                    const ChannelScales* scales = nullptr);
std::shared_ptr<const LoraAdapter> load_mix_for(const EngineOptions& options,
                                                const ModuleTable& modules,
                                                const std::vector<MixMember>& members);

}  // namespace graft
