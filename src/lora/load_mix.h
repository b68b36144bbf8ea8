#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "lora/lora_adapter.h"

namespace graft {

// See Engine::load_mix. The sum of w_i * scale_i * B_i A_i is itself a LoRA: its A stacks the
// w_i * scale_i * A_i, and its B has the B_i side by side. So a mix is an ordinary adapter to every
// kernel, to the scheduler and to the prefix cache. Throws AdapterError.
std::shared_ptr<const LoraAdapter> load_mix(std::span<const MixMember> members,
                                            const ModuleTable& model, std::optional<int> max_rank,
                                            std::string_view expert_layout = {});

}  // namespace graft
