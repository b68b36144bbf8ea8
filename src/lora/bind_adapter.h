#pragma once

#include <memory>

#include "lora/lora_adapter.h"
#include "lora/peft_adapter.h"

namespace graft {

// Converts an adapter to the layout of the model's backend, dropping saved tensors that equal the
// model's own. The caller has filled in the rebasing fields of `info`. Throws CheckpointError.
std::shared_ptr<const LoraAdapter> bind_adapter(const PeftAdapter& adapter,
                                                const ModuleTable& model, AdapterInfo info);

// Whether `saved` equals the module's "weight" or "bias", and so changes nothing.
bool is_models_own(const ModuleTable& model, const Module& module, const char* parameter,
                   const StoredTensor& saved);

}  // namespace graft
