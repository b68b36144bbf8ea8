#pragma once

#include <optional>
#include <string>

#include "backend/cuda/cuda_backend.h"

namespace graft::cuda {

// Runs each trial on the GPU and on the reference backend. The results must agree, and the GPU's
// must be bit-identical across kernel variants, batch splits and graph replays. Returns a
// description of the first failure, if any. This catches wrong layouts and arithmetic, but not rare
// races.
std::optional<std::string> run_self_test(CudaBackend& gpu);

}  // namespace graft::cuda
