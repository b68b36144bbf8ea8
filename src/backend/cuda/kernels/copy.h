#pragma once

#include <cstddef>

namespace graft::cuda {

inline constexpr int kCopyThreads = 128;
inline constexpr int kCopyFloatsPerBlock = 8 * kCopyThreads;

// The kernel copy_floats. The two ranges may not overlap.
struct CopyArgs {
  const float* from;
  float* to;
  std::size_t count;
};

}  // namespace graft::cuda
