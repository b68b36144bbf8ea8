#pragma once

#include <string_view>
#include <vector>

#include "lora/peft_adapter.h"

namespace graft {

// Fills `adapter.changes` by the tensors' names. Each tensor finds its place, is dropped as unused
// or as a packed copy of the model's own, is set aside with a warning because the model skips its
// module, or is refused with a CheckpointError.
void assign_tensors(const std::vector<StoredTensor>& tensors, const ModuleTable& model,
                    std::string_view expert_layout, PeftAdapter& adapter);

}  // namespace graft
