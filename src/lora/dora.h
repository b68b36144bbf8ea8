#pragma once

#include <span>
#include <vector>

#include "lora/peft_adapter.h"

namespace graft {

// DoRA's gain for each output n: magnitude[n] / norm of output n's weights in W + scale * B A. W is
// the adapter's own weight if it has one, else the served model's. Both functions here read all of
// W, and throw CheckpointError.
std::vector<float> dora_gains(const ModuleChange& change, const ModuleTable& model);

// The DoRA magnitudes that keep the gains unchanged, for a linear layer whose other tensors have
// been rebased by rescaled() with these arguments.
std::vector<float> moved_magnitudes(const ModuleChange& change, const ModuleTable& model,
                                    std::span<const float> row_divisors,
                                    std::span<const float> column_factors);

}  // namespace graft
