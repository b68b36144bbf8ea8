#include <cuda_fp16.h>

#include <cstdint>

#include "wgmma_faults.h"

using graft::sim::WgmmaFault;

// Multiplies a 64 x 16 matrix of ones by a 16 x 8 matrix of twos, so that every sum is 32.
extern "C" __global__ void product(float* out, WgmmaFault fault) {
  __shared__ __align__(128) __half b[16 * 8];
  b[threadIdx.x] = __float2half(2);
  if (fault != WgmmaFault::kNoProxyFence)
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();

  const uint32_t ones = 0x3C003C00;
  const uint64_t descriptor = __cvta_generic_to_shared(b) >> 4 | (128 >> 4) << 16;
  float sums[4] = {};
  if (fault != WgmmaFault::kNoFence) asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0,%1,%2,%3}, {%4,%4,%4,%4}, %5, 1,1,1,0;"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(ones), "l"(descriptor)
      : "memory");
  if (fault != WgmmaFault::kNoCommit) asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  if (fault == WgmmaFault::kEarlyOverwrite) {
    __syncthreads();
    b[threadIdx.x] = __float2half(3);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
  }
  if (fault != WgmmaFault::kNoWait) asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  for (int i = 0; i < 4; ++i) {
    asm volatile("" : "+f"(sums[i])::"memory");
    out[4 * threadIdx.x + i] = sums[i];
  }
}
