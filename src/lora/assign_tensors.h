#pragma once

#include <string_view>
#include <vector>

#include "lora/peft_adapter.h"

namespace graft {

// Fills `adapter.changes` from the tensors' names. Each tensor is assigned to a module's slot,
// dropped (as training-only, or as a copy of the model's quantized tensor), set aside with a
// warning because the model skips its module, or refused with a CheckpointError.
void assign_tensors(const std::vector<StoredTensor>& tensors, const ModuleTable& model,
                    std::string_view expert_layout, PeftAdapter& adapter);

}  // namespace graft
