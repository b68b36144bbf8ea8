#pragma once

#include "backend/cuda/kernels/device.cuh"

// Programmatic dependent launch. A kernel that is launched with Start::kEarly may start
// while earlier kernels of the list still run, which hides its launch and lets it fetch weights
// meanwhile. Such a kernel must follow these rules, which the simulator checks:
//
// - Until a warp has called wait_for_earlier_kernels(), it writes no global memory, and reads only
//   what no kernel of the list writes: weights and the stream's table.
// - It never reads another kernel's output with __ldg.
// - Some warp of the grid does wait, so that later kernels need wait only for this one.
//
// A source file that includes this header is also compiled for compute_90. Older targets have no
// such instructions, and Stream launches their kernels in the ordinary way.

namespace graft::cuda {

// The next kernel may start once every thread block has called this or ended.
GRAFT_DEVICE void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

GRAFT_DEVICE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace graft::cuda
