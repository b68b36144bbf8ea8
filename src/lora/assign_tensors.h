#pragma once

#include <vector>

#include "lora/peft_adapter.h"

namespace graft {

// Fills `adapter.changes` by the tensors' names. Each tensor finds its place, is dropped as unused
// or as a packed copy of the model's own, or is refused with a CheckpointError.
void assign_tensors(const std::vector<StoredTensor>& tensors, const ModuleTable& model,
                    PeftAdapter& adapter);

}  // namespace graft
