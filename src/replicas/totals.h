#pragma once

#include "replicas/replica.h"

namespace graft {

// Threads and memory are summed, and limits are the lowest. A line of the log that not the first
// replica has is labelled with the one that has it.
EngineInfo total_info(const Replicas& replicas);

// A replica that is not up keeps its counts, so that the totals never fall.
void add_stats(EngineStats& total, const EngineStats& one, bool is_up);

}  // namespace graft
