#pragma once

#include "checkpoint/config_sizes.h"
#include "layers/mamba2.h"

// Reads the settings of Mamba-2 layers. These throw CheckpointError.

namespace graft {

// For each size of a ScanShape, so that a state's size fits an int.
inline constexpr int kMaxScanSize = 1 << 10;

// Reads the number of groups, which must divide `num_heads`.
int read_scan_groups(const Config& config, const char* key, int fallback, int num_heads);

// Sets the limits of the step from the pair under `key`, if there is one.
void read_step_limits(const Config& config, const char* key, Mamba2Config& mamba);

}  // namespace graft
