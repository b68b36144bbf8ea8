#pragma once

#include <cstddef>

#include "engine/loading/loaded_model.h"

namespace graft {

// The most tokens that one step computes of a sequence: the step's budget, or a whole image.
int max_chunk_tokens(const EngineOptions& options, const LoadedModel& loaded);

// The memory for the temporaries of the largest step. On the CPU it is an upper estimate. On a GPU
// it is measured by a dry run of the model and then reserved, which may throw a gpu_refusal().
std::size_t reserve_largest_step(const EngineOptions& options, const LoadedModel& loaded);

}  // namespace graft
