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

// A tensor's heads and the RoPE rotation to apply, as in Backend::rotate. With num_angles == 0 the
// heads are left unchanged.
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
  const float* values;        // shaped as the keys; unused by a latent cache
  const std::int32_t* slots;  // for each row, block * kPageTokens + token, or -1 to skip it
  const float* fp8_scales;    // [head, side]
  float limit;                // magnitudes >= limit are treated as not finite
};

// Arguments of rotate_and_store, which runs one warp per head of `other` and then of `keys`. It
// rotates both in place and, unless `write.slots` is null, stores the keys and values in the cache.
// No buffer that the kernel writes may overlap any other argument.
struct RotateAndStoreArgs {
  HeadRotation other;
  HeadRotation keys;
  CacheWrite write;
};

}  // namespace graft::cuda
