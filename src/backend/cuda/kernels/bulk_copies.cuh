#pragma once

#include "backend/cuda/kernels/matmul.h"
#include "backend/cuda/kernels/tensor_cores.cuh"

// Hopper's copy engine (TMA), and the mbarriers on which its copies complete. Barriers and
// destinations are shared memory addresses.

namespace graft::cuda {

inline constexpr int kBarrierBytes = 8;

// True in one lane. Under this condition, ptxas issues a bulk copy without a loop over lanes.
GRAFT_DEVICE bool is_elected() {
  std::uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

// A phase of the barrier ends when `count` threads have arrived and all expected bytes have landed.
GRAFT_DEVICE void init_barrier(std::uint32_t barrier, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
}

// Makes this thread's init_barrier() calls visible to the copy engine. A block barrier must follow.
GRAFT_DEVICE void publish_barriers() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

GRAFT_DEVICE void arrive_if(bool condition, std::uint32_t barrier) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
          barrier),
      "r"(static_cast<std::uint32_t>(condition))
      : "memory");
}

GRAFT_DEVICE void arrive_and_expect(std::uint32_t barrier, int size_bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier),
               "r"(size_bytes)
               : "memory");
}

// Waits for the end of the phase with this parity. On a new barrier, parity 1 counts as ended.
GRAFT_DEVICE void wait_for_phase(std::uint32_t barrier, std::uint32_t parity) {
  std::uint32_t has_ended;
  do {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; "
        "selp.u32 %0, 1, 0, p; }"
        : "=r"(has_ended)
        : "r"(barrier), "r"(parity)
        : "memory");
  } while (has_ended == 0);
}

// The addresses and the size are multiples of 16 bytes.
GRAFT_DEVICE void copy_bulk(std::uint32_t to, const void* from, int size_bytes,
                            std::uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(size_bytes), "r"(barrier)
      : "memory");
}

// Copies the map's box whose corner is at `row` and `col`. What lies outside the matrix is zeros.
GRAFT_DEVICE void copy_box(std::uint32_t to, const TensorMap& map, int row, int col,
                           std::uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3}], [%4];" ::"r"(to),
      "l"(&map), "r"(col), "r"(row), "r"(barrier)
      : "memory");
}

GRAFT_DEVICE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

}  // namespace graft::cuda
