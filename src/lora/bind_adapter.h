#pragma once

#include <memory>

#include "lora/lora_adapter.h"
#include "lora/peft_adapter.h"

namespace graft {

// Lays an adapter out for the model's backend, without the saved tensors that equal the model's.
// `info` comes with what is known of rebasing. Throws CheckpointError.
std::shared_ptr<const LoraAdapter> bind_adapter(const PeftAdapter& adapter,
                                                const ModuleTable& model, AdapterInfo info);

}  // namespace graft
