#pragma once

#include <cstdint>

#include "backend/cuda/kernels/kv_cache.h"

namespace graft::cuda {

inline constexpr int kRopeThreads = 128;
inline constexpr int kRopeHeadsPerBlock = kRopeThreads / 32;

// The kernel rope_angles, with a thread for each row and frequency.
struct RopeAnglesArgs {
  const int* positions;  // [num_rows, 3]
  const float* frequencies;
  const int* axes;  // may be null
  float* out;
  int num_rows;
  int num_angles;
  float factor;
};

// The heads of a tensor, and how Backend::rotate turns them. With no angles they stay as they are.
struct HeadRotation {
  float* x;
  const float* angles;
  int num_rows;
  int num_heads;
  int head_dim;
  int num_angles;
  int first_channel;
  bool pairs_neighbours;

  [[nodiscard]] constexpr int count() const { return num_rows * num_heads; }
};

struct CacheWrite {
  CacheView cache;
  const float* values;        // shaped as the keys
  const std::int32_t* slots;  // for each row, block * kPageTokens + token, or -1 to skip it
  const float* fp8_scales;    // [head, side]
  float limit;                // a magnitude from here on counts as not finite
};

// The kernel rotate_and_store, with a warp for each head of `other` and then of `keys`. It rotates
// both in place, and stores the keys with their values unless `write.slots` is null. Nothing that
// it writes may overlap anything else that it is given.
struct RotateAndStoreArgs {
  HeadRotation other;
  HeadRotation keys;
  CacheWrite write;
};

}  // namespace graft::cuda
