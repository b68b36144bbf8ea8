#pragma once

#include <cstddef>

#include "backend/cuda/kernels/copy.h"
#include "backend/cuda/stream.h"

namespace graft::cuda {

// Queues a copy, bit for bit, between two ranges on the device that do not overlap.
inline void copy_floats(Stream& stream, const float* from, float* to, std::size_t count) {
  const auto num_blocks = static_cast<int>(ceil_div(count, kCopyFloatsPerBlock));
  stream.launch("copy_floats", {{num_blocks}, kCopyThreads}, CopyArgs{from, to, count});
}

}  // namespace graft::cuda
