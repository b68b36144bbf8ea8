// Kernels that are sound, unless `fault` plants a mistake in them. Most copy `in` to `out` in
// reverse, with one block of 64 threads.
#include <cuda_fp16.h>
#include <cuda_pipeline.h>

#include <cassert>

#define KERNEL(name) extern "C" __global__ void name(const float* in, float* out, int fault)

constexpr int kCount = 64;

KERNEL(read_after_write) {
  __shared__ float tile[kCount];
  tile[threadIdx.x] = in[threadIdx.x];
  if (!fault) __syncthreads();
  out[threadIdx.x] = tile[kCount - 1 - threadIdx.x];
}

KERNEL(write_after_read) {
  __shared__ volatile float tile[kCount];
  tile[threadIdx.x] = in[threadIdx.x];
  __syncthreads();
  out[threadIdx.x] = tile[kCount - 1 - threadIdx.x];
  if (!fault) __syncthreads();
  tile[threadIdx.x] = -1;
}

// Both warps write the flag, which is harmless as long as they agree.
KERNEL(write_after_write) {
  __shared__ volatile int last;
  if (threadIdx.x % 32 == 0) last = fault ? threadIdx.x : kCount - 1;
  __syncthreads();
  out[threadIdx.x] = in[last - threadIdx.x];
}

KERNEL(read_after_atomic) {
  __shared__ int count;
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  atomicAdd(&count, 1);
  if (!fault) __syncthreads();
  out[threadIdx.x] = in[max(*static_cast<volatile int*>(&count) - 1 - int(threadIdx.x), 0)];
}

KERNEL(exchange_within_warp) {
  __shared__ volatile float tile[kCount];
  tile[threadIdx.x] = in[threadIdx.x ^ 32];
  if (!fault) __syncwarp();
  out[threadIdx.x] = tile[threadIdx.x ^ 31];
}

KERNEL(short_wait) {
  __shared__ float tiles[2][kCount];
  for (float* tile : {tiles[0], tiles[1]}) {
    __pipeline_memcpy_async(tile + threadIdx.x, in + threadIdx.x, sizeof(float));
    __pipeline_commit();
  }
  __pipeline_wait_prior(1);
  __syncthreads();
  out[threadIdx.x] = tiles[fault][kCount - 1 - threadIdx.x];
}

KERNEL(barrier_before_wait) {
  __shared__ float tile[kCount];
  __pipeline_memcpy_async(tile + threadIdx.x, in + threadIdx.x, sizeof(float));
  __pipeline_commit();
  if (fault) __syncthreads();
  __pipeline_wait_prior(0);
  if (!fault) __syncthreads();
  out[threadIdx.x] = tile[kCount - 1 - threadIdx.x];
}

KERNEL(global_exchange) {
  out[threadIdx.x] = in[threadIdx.x];
  if (!fault) __syncthreads();
  const float value = out[kCount - 1 - threadIdx.x];
  __syncthreads();
  out[threadIdx.x] = value;
}

KERNEL(global_overwrite) {
  if (fault) out[threadIdx.x ^ 32] = -1;
  out[threadIdx.x] = in[kCount - 1 - threadIdx.x];
}

// Each block leaves a part, and the last to finish adds them all into parts[gridDim.x].
extern "C" __global__ void last_block_adds(int* parts, unsigned* num_done, bool fences,
                                           bool uses_read_only_cache) {
  parts[blockIdx.x] = blockIdx.x + 1;
  if (fences) __threadfence();
  if (atomicAdd(num_done, 1) != gridDim.x - 1) return;
  int sum = 0;
  for (int i = 0; i < gridDim.x; ++i)
    sum += uses_read_only_cache ? __ldg(parts + i) : __ldcg(parts + i);
  parts[gridDim.x] = sum;
}

KERNEL(stray_global) { out[threadIdx.x] = in[kCount - 1 - threadIdx.x + fault]; }

KERNEL(stray_shared) {
  __shared__ float tile[kCount];
  tile[threadIdx.x + fault] = in[threadIdx.x];
  __syncthreads();
  out[threadIdx.x] = tile[kCount - 1 - threadIdx.x];
}

KERNEL(stray_local) {
  volatile float copy[kCount];
  for (int i = 0; i < kCount; ++i) copy[i] = in[i];
  out[threadIdx.x] = copy[kCount - 1 - int(threadIdx.x) - fault];
}

KERNEL(misaligned) {
  const float2 pair = reinterpret_cast<const float2*>(in + fault)[threadIdx.x / 2 % (32 - fault)];
  out[kCount - 1 - threadIdx.x] = threadIdx.x % 2 == 0 ? pair.x : pair.y;
}

KERNEL(divergent_barrier) {
  if (!fault || threadIdx.x % 2 == 0) __syncthreads();
  out[threadIdx.x] = __shfl_xor_sync(~0U, in[threadIdx.x ^ 32], 31);
}

KERNEL(wrong_members) {
  out[threadIdx.x] = __shfl_xor_sync(fault ? 0xFFFF : ~0U, in[threadIdx.x ^ 32], 31);
}

KERNEL(endless_wait) {
  while (fault && *static_cast<const volatile float*>(in) >= 0) continue;
  out[threadIdx.x] = in[kCount - 1 - threadIdx.x];
}

KERNEL(trapping) {
  if (fault) __trap();
  out[threadIdx.x] = in[kCount - 1 - threadIdx.x];
}

KERNEL(asserting) {
  assert(!fault);
  out[threadIdx.x] = in[kCount - 1 - threadIdx.x];
}

// Three values for each thread that nothing has written: global, shared and local.
KERNEL(uninitialized) {
  __shared__ volatile float tile[kCount];
  volatile float own[2];
  own[1 - fault] = 0;
  out[3 * threadIdx.x] = in[threadIdx.x];
  out[3 * threadIdx.x + 1] = tile[threadIdx.x];
  out[3 * threadIdx.x + 2] = own[fault];
}

KERNEL(fusable_halves) {
  out[0] = __low2float(__hmul2(__float2half2_rn(in[0]), __float2half2_rn(in[1])));
}

KERNEL(float_atomic) { atomicAdd(out, in[threadIdx.x]); }

// For the profile: here `fault` is a stride.
KERNEL(strided) {
  __shared__ volatile float tile[32 * 32];
  tile[threadIdx.x * fault] = in[threadIdx.x * fault];
  out[threadIdx.x] = tile[threadIdx.x * fault];
}

// out[0] counts the warps, and each leaves its number in the next free place.
extern "C" __global__ void record_order(int* out) {
  if (threadIdx.x % 32 == 0)
    out[1 + atomicAdd(out, 1)] = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
}

extern "C" __global__ void scale_and_add(int* value, int factor, int term) {
  *value = *value * factor + term;
}
