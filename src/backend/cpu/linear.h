#pragma once

#include <span>

#include "backend/cpu/kernel_table.h"
#include "backend/operands.h"
#include "base/arena.h"
#include "base/thread_pool.h"

namespace graft::cpu {

// Backend::linear over PackedWeights, in three passes:
// 1. x is converted to each input type that some weight needs.
// 2. The adapters' A matmuls run.
// 3. Each output tile gets its base matmul, B matmuls, gain, bias and activation while it is in the
// CPU cache.
void run_linear(Tensor x, std::span<const LinearOp> ops, const KernelTable& kernels,
                ThreadPool& pool, Arena& arena);

// A fused, bit-identical Backend::gated_linear, which consumes each tile of `up` while it is in the
// CPU cache. Returns false, having done nothing, if `gate` and `up` are split at different rows.
bool run_gated_linear(Tensor x, std::span<const LinearOp> ops, Tensor gate, Tensor up,
                      Activation activation, const KernelTable& kernels, ThreadPool& pool,
                      Arena& arena);

}  // namespace graft::cpu
