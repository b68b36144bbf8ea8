#pragma once

#include <string_view>

#include "checkpoint/config.h"
#include "pooling/plan.h"

namespace graft {

// Applies is_matryoshka and matryoshka_dimensions of a config.json. Throws CheckpointError.
void apply_matryoshka(const Config& config, PoolingPlan& plan);

// Applies an object with the keys of vLLM's PoolerConfig. Throws CheckpointError.
void apply_pooler_config(const Config& config, PoolingPlan& plan);

// The same for EngineOptions::pooler_config, which may be empty. Throws OptionError.
void apply_pooler_option(std::string_view text, PoolingPlan& plan);

}  // namespace graft
