#pragma once

#include <optional>
#include <string>

#include "backend/cuda/cuda_backend.h"

namespace graft::cuda {

// Runs each trial on the GPU and on the reference backend. The two must agree, and on the GPU no
// variant of a kernel, cut of the rows or replay of a graph may change a bit. Returns what failed,
// if anything did. This catches wrong layouts and arithmetic, but not a rare race.
std::optional<std::string> run_self_test(CudaBackend& gpu);

}  // namespace graft::cuda
