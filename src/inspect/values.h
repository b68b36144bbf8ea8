#pragma once

#include "engine/loading/loaded_model.h"
#include "graft/inspect.h"

namespace graft {

// Reads every matrix of a model that was loaded with headers_only, one at a time on each thread,
// and adds to `facts` what the headers cannot show.
void inspect_values(const EngineOptions& options, const LoadedModel& model, ThreadPool& pool,
                    CheckpointFacts& facts);

}  // namespace graft
