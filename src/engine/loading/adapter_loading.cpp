#include "engine/loading/adapter_loading.h"

#include <fmt/format.h>

#include "backend/cuda/open.h"
#include "lora/load_adapter.h"
#include "lora/load_mix.h"

namespace graft {

std::shared_ptr<const LoraAdapter> load_with_gpu_errors(const std::filesystem::path& folder,
                                                        const AdapterLoad& load) {
  try {
    return load();
  } catch (const cuda::OutOfDeviceMemory& error) {
    throw AdapterError(fmt::format(
        "{}: the GPU has no room for this adapter: {}. Unload other adapters, or start again with "
        "a larger --lora-memory-bytes.",
        folder.string(), error.what()));
  } catch (const cuda::DeviceError& error) {
    throw EngineStoppedError(error.what());
  }
}

std::shared_ptr<const LoraAdapter> load_adapter_for(const EngineOptions& options,
                                                    const ModuleTable& modules,
                                                    const std::filesystem::path& folder,
                                                    const ChannelScales* scales) {
  return load_with_gpu_errors(folder, [&] {
    return load_adapter(folder, modules, options.max_lora_rank, scales, options.expert_lora_layout);
  });
}

std::shared_ptr<const LoraAdapter> load_mix_for(const EngineOptions& options,
                                                const ModuleTable& modules,
                                                const std::vector<MixMember>& members) {
  return load_with_gpu_errors(kMixSubject, [&] {
    return load_mix(members, modules, options.max_lora_rank, options.expert_lora_layout);
  });
}

}  // namespace graft
