#pragma once

#include "engine/loading/loaded_model.h"
#include "graft/inspect.h"

namespace graft {

// Reads every matrix of a model that was laid out from its headers, one at a time on each thread,
// and adds what only the values can show.
void inspect_values(const std::filesystem::path& folder, const LoadedModel& model, ThreadPool& pool,
                    CheckpointFacts& facts);

}  // namespace graft
