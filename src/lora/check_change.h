#pragma once

#include "lora/peft_adapter.h"

namespace graft {

// Checks one module's tensors against its shape and the config, sets the scale, and rewrites QALoRA
// and BD-LoRA as plain LoRA. Throws CheckpointError.
void check_change(ModuleChange& change, const PeftConfig& config, bool is_classifier);

}  // namespace graft
