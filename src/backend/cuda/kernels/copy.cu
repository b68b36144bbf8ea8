#include "backend/cuda/kernels/copy.h"
#include "backend/cuda/kernels/device.cuh"

namespace graft::cuda {

GRAFT_KERNEL(kCopyThreads) copy_floats(const CopyArgs args) {
  const std::size_t first = std::size_t{blockIdx.x} * kCopyFloatsPerBlock;
  const std::size_t end = min(first + kCopyFloatsPerBlock, args.count);
  for (std::size_t i = first + threadIdx.x; i < end; i += kCopyThreads) args.to[i] = args.from[i];
}

}  // namespace graft::cuda
