#pragma once

#include <span>
#include <vector>

#include "lora/peft_adapter.h"

namespace graft {

// DoRA's factor for each output: its magnitude over the norm of that output's weights in
// W + scale * B A. W is the adapter's own weight, or else the model's as it is served. Both read
// all of W, and throw CheckpointError.
std::vector<float> dora_gains(const ModuleChange& change, const ModuleTable& model);

// The magnitudes that keep those factors, for a linear layer whose other tensors have been moved by
// rescaled() with these arguments.
std::vector<float> moved_magnitudes(const ModuleChange& change, const ModuleTable& model,
                                    std::span<const float> row_divisors,
                                    std::span<const float> column_factors);

}  // namespace graft
