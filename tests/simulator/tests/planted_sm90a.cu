#include <cuda_fp16.h>

#include <cstdint>

#include "backend/cuda/kernels/bulk_copies.cuh"
#include "backend/cuda/kernels/overlap.cuh"
#include "hopper_faults.h"

using graft::sim::BulkFault;
using graft::sim::OverlapFault;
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

// Reverses 64 values, which come in two bulk copies.
extern "C" __global__ void reverse_in_bulk(const float* in, float* out, BulkFault fault) {
  using namespace graft::cuda;
  __shared__ __align__(16) float values[64];
  __shared__ uint64_t storage;
  const uint32_t barrier = shared_address(&storage);
  if (threadIdx.x == 0) init_barrier(barrier, 1);
  if (fault != BulkFault::kNoInitBarrier) __syncthreads();
  if (threadIdx.x == 0) {
    arrive_and_expect(barrier, fault == BulkFault::kTooFewBytes    ? 128
                               : fault == BulkFault::kTooManyBytes ? 384
                                                                   : 256);
    for (const int first : {0, 32}) {
      copy_bulk(shared_address(values + first), in + first, 128, barrier);
    }
  }
  if (fault != BulkFault::kNoWait) wait_for_phase(barrier, fault == BulkFault::kWrongParity);
  if (fault == BulkFault::kNoWait || fault == BulkFault::kWrongParity) __syncthreads();
  out[threadIdx.x] = values[63 - threadIdx.x];
}

extern "C" __global__ void add_one(const float* in, float* out, OverlapFault fault) {
  using namespace graft::cuda;
  allow_next_kernel();
  if (fault == OverlapFault::kNoWait) return;
  if (fault == OverlapFault::kEarlyWrite) out[threadIdx.x] = 0;
  float value = fault == OverlapFault::kEarlyRead ? in[threadIdx.x] : 0;
  wait_for_earlier_kernels();
  value += fault == OverlapFault::kReadOnlyCache ? __ldg(in + threadIdx.x) : in[threadIdx.x];
  out[threadIdx.x] = value + 1;
}
