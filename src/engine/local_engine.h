#pragma once

#include <memory>

#include "base/process_limits.h"
#include "engine/engine_core.h"
#include "engine/followers.h"
#include "engine/loading/loaded_model.h"
#include "engine/outbox.h"

namespace graft {

// Loads the model and schedules in this process. `followers` is null unless others hold a share of
// the model; it and `outbox` must outlive the engine. The options are those that
// start_on_best_device() gave. Throws CheckpointError or OptionError.
std::unique_ptr<EngineCore> make_local_engine(const EngineOptions& options,
                                              const ProcessLimits& limits, Outbox& outbox,
                                              const LoadSettings& settings = {},
                                              Followers* followers = nullptr);

// On a GPU, this also sets aside the memory of the largest step. Throws a gpu_refusal().
MemoryFacts gather_facts(const EngineOptions& options, const ProcessLimits& limits,
                         const LoadedModel& loaded);

}  // namespace graft
