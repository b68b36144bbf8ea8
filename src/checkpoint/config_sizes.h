#pragma once

#include <optional>

#include "checkpoint/config.h"

// Sizes in a config, checked against limits. These throw CheckpointError.

namespace graft {

// Far above any model's, and low enough that products of them fit an int.
inline constexpr int kMaxWidth = 1 << 24;
inline constexpr int kMaxCount = 1 << 12;
inline constexpr int kMaxPositions = 1 << 30;

// A whole number from 1 to `most`. With no fallback, the key is required.
int read_size(const Config& config, const char* key, std::optional<int> fallback, int most);

// The same for a vision config, which may write a size as a [height, width] pair of equal sides.
int read_square_size(const Config& config, const char* key, int fallback, int most = 1 << 20);

}  // namespace graft
