#pragma once

#include <memory>

#include "lora/peft_adapter.h"

namespace graft {

// As ModuleTable::find, but a head of one layer may be called "score" or "classifier".
const Module* find_adapted_module(const ModuleTable& model, const PeftConfig& config,
                                  std::string_view name);

// Sets aside LoRA on a head's layer that the model lacks and that the adapter's task never runs, as
// when an embedder was trained on all the linear layers of a BERT with a random pooler.
void drop_idle_head_layers(PeftAdapter& adapter, const ModuleTable& model);

// Checks that a classifier and the model together have every layer of its head. Throws
// CheckpointError.
void check_head(const PeftAdapter& adapter, const ModuleTable& model);

// What requests with the adapter can do: as its own head or its sentence-transformers files say, or
// else as the model does. Throws CheckpointError.
std::shared_ptr<const PoolingPlan> plan_adapter(const PeftAdapter& adapter,
                                                const ModuleTable& model);

}  // namespace graft
