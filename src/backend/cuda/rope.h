#pragma once

#include "backend/cuda/kernels/rope.h"
#include "backend/cuda/stream.h"

namespace graft::cuda {

// Writes keys and their values into a cache of `cache_bytes`. Where possible, the write is fused
// into the preceding launch that rotates the keys.
void store_keys(Stream& stream, Tensor keys, const CacheWrite& write, std::size_t cache_bytes);

}  // namespace graft::cuda
