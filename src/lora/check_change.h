#pragma once

#include "lora/peft_adapter.h"

namespace graft {

// Checks one module's tensors against its shape and the config, sets the scale, and rewrites
// QALoRA, BD-LoRA and the tensors of convolutions as plain matrices. Throws CheckpointError.
void check_change(ModuleChange& change, const PeftAdapter& adapter, const ModuleTable& model);

}  // namespace graft
