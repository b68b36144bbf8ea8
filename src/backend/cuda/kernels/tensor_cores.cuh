#pragma once

#include "backend/cuda/kernels/device.cuh"

// The instructions that feed and run tensor cores, from sm_80 on. The PTX manual has the layouts.

namespace graft::cuda {

GRAFT_DEVICE std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

// sums [16, 8] += a [16, 16] * b [16, 8], by a whole warp.
GRAFT_DEVICE void mma(float (&sums)[4], const Half2 (&a)[4], Half2 b0, Half2 b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Loads four 8 x 8 matrices. Lane i gives the shared address of row i % 8 of matrix i / 8.
GRAFT_DEVICE void load_matrices(Half2 (&out)[4], std::uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(row_address)
               : "memory");
}

GRAFT_DEVICE void load_matrices_transposed(Half2 (&out)[4], std::uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(row_address)
               : "memory");
}

// Starts to copy 16 bytes to shared memory, or to write zeros there without reading `from`.
GRAFT_DEVICE void copy_async(std::uint32_t to, const void* from, bool reads = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(reads ? 16 : 0)
               : "memory");
}

// Commits the cp.async copies that this thread has started since its last commit as one group.
GRAFT_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kUnfinished of this thread's cp.async groups are pending.
template <int kUnfinished>
GRAFT_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kUnfinished) : "memory");
}

}  // namespace graft::cuda
