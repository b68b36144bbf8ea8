#pragma once

#include <cstdint>

// Helpers for all kernel files. They avoid cuda_fp16.h, which would double the compile time.

#define GRAFT_KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define GRAFT_DEVICE __device__ __forceinline__

namespace graft::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFF;

// Two FP16 values, the first in the low bits.
using Half2 = std::uint32_t;

GRAFT_DEVICE float infinity() { return __int_as_float(0x7F800000); }
GRAFT_DEVICE float not_a_number() { return __int_as_float(0x7FFFFFFF); }

GRAFT_DEVICE Half2 to_half2(float low, float high) {
  Half2 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

GRAFT_DEVICE std::uint16_t to_half(float value) {
  std::uint16_t half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
}

GRAFT_DEVICE float half_to_float(std::uint16_t half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

GRAFT_DEVICE float bf16_to_float(std::uint16_t bits) {
  return __uint_as_float(static_cast<std::uint32_t>(bits) << 16);
}

// Decodes an E4M3 code that is not NaN. Its fields, read as an FP16, give the value / 2^8.
GRAFT_DEVICE float e4m3_to_float(std::uint32_t code) {
  return half_to_float(static_cast<std::uint16_t>((code & 0x80) << 8 | (code & 0x7F) << 7)) * 256;
}

// Combines the values of a whole warp in one fixed tree. Every lane gets the same result.
template <class T, class Combine>
GRAFT_DEVICE T warp_reduce(T value, const Combine& combine) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

GRAFT_DEVICE float warp_sum(float value) {
  return warp_reduce(value, [](float a, float b) { return a + b; });
}

// Reduces over a thread block of whole warps, combining the warps' results in order. `shared` needs
// one entry per warp, and may be reused as soon as the call returns.
template <class T, class Combine>
GRAFT_DEVICE T block_reduce(T value, T* shared, const Combine& combine) {
  value = warp_reduce(value, combine);
  if (blockDim.x == kWarpSize) return value;
  if (threadIdx.x % kWarpSize == 0) shared[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = shared[0];
  for (unsigned warp = 1; warp < blockDim.x / kWarpSize; ++warp) {
    value = combine(value, shared[warp]);
  }
  __syncthreads();
  return value;
}

// Counts one arrival at `counter`, one of Stream::counters(), and returns whether it is the last of
// `count`. The last resets the counter.
GRAFT_DEVICE bool count_arrival(int* counter, int count) {
  int num_before;
  asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], 1;"
               : "=r"(num_before)
               : "l"(counter)
               : "memory");
  if (num_before == count - 1) *counter = 0;
  return num_before == count - 1;
}

// Returns whether this thread block is the last of `count` to arrive at `counter`. The last sees
// the other blocks' writes, provided that it loads them with __ldcg. All threads must call this.
GRAFT_DEVICE bool arrives_last(int* counter, int count) {
  __syncthreads();
  return __syncthreads_or(threadIdx.x == 0 && count_arrival(counter, count)) != 0;
}

// The same for warps.
GRAFT_DEVICE bool warp_arrives_last(int* counter, int count) {
  __syncwarp();
  const bool is_last = threadIdx.x % kWarpSize == 0 && count_arrival(counter, count);
  __syncwarp();
  return __any_sync(kAllLanes, is_last);
}

GRAFT_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace graft::cuda
