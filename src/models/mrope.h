#pragma once

#include <vector>

#include "checkpoint/config.h"

// M-RoPE gives each frequency an axis of Position: time, row or column. `rope` is the config's RoPE
// object, whose mrope_section counts the frequencies of each axis, and `fallback` is that key's
// default. These throw CheckpointError.

namespace graft {

// The axes follow one another, each with its count of frequencies.
std::vector<int> read_sectioned_axes(const Config& rope, int num_frequencies,
                                     const std::vector<int>& fallback);

// Frequency i uses axis i % 3 until that axis has its count. The remaining frequencies use time.
std::vector<int> read_interleaved_axes(const Config& rope, int num_frequencies,
                                       const std::vector<int>& fallback);

}  // namespace graft
