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

// Returns whether this thread block is the last of `count` to arrive at `counter`, one of
// Stream::counters(). The last block resets the counter, and sees the other blocks' writes provided
// that it loads them with __ldcg. All threads of the block must call this.
GRAFT_DEVICE bool arrives_last(int* counter, int count) {
  __threadfence();
  __syncthreads();
  const bool is_last = threadIdx.x == 0 && atomicAdd(counter, 1) == count - 1;
  if (is_last) *counter = 0;
  if (__syncthreads_or(is_last) == 0) return false;
  __threadfence();
  return true;
}

}  // namespace graft::cuda
