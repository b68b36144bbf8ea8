// Kernels in ordinary CUDA C++, which show that the simulator runs what nvcc emits.
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_scan.cuh>

#include "portable_code.h"

extern "C" __global__ void portable(const uint64_t* values, uint64_t* out) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  graft::sim::compute(values[blockIdx.x], values[threadIdx.x],
                      out + index * graft::sim::kMaxResults);
}

extern "C" __global__ void functions(const float* in, float* out) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  const float x = in[index];
  const float results[] = {expf(x),
                           exp2f(x),
                           logf(fabsf(x)),
                           erff(x),
                           tanhf(x),
                           sinf(x),
                           cosf(x),
                           log1pf(fabsf(x)),
                           rsqrtf(fabsf(x)),
                           powf(fabsf(x), 0.3F),
                           float(sin(double{x})),
                           float(exp(double{x}))};
  memcpy(out + index * 12, results, sizeof results);
}

// Sorts 256 keys, and replaces them by their running sums.
extern "C" __global__ void sort_and_scan(unsigned* keys) {
  using Sort = cub::BlockRadixSort<unsigned, 128, 2>;
  using Scan = cub::BlockScan<unsigned, 128>;
  __shared__ Sort::TempStorage sort_storage;
  __shared__ Scan::TempStorage scan_storage;
  unsigned own[] = {keys[2 * threadIdx.x], keys[2 * threadIdx.x + 1]};
  Sort(sort_storage).Sort(own);
  Scan(scan_storage).InclusiveSum(own, own);
  keys[2 * threadIdx.x] = own[0];
  keys[2 * threadIdx.x + 1] = own[1];
}

struct Table {
  int* out;
  int entries[8];
};

__constant__ int kSquares[4] = {0, 1, 4, 9};

// Reads one pointer that leads to a different space from lane to lane.
extern "C" __global__ void spaces(const __grid_constant__ Table table) {
  extern __shared__ int dynamic[];
  const int lane = threadIdx.x;
  int own[2] = {200 + lane, 200 - lane};
  dynamic[lane] = 100 + lane;
  table.out[lane] = 300 + lane;
  const int* volatile pointers[] = {&dynamic[lane], &own[lane % 2], &table.out[lane],
                                    &table.entries[lane % 8], &kSquares[lane % 4]};
  table.out[lane] = *pointers[lane % 5];
}
