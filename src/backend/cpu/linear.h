#pragma once

#include <span>

#include "backend/cpu/kernel_table.h"
#include "backend/operands.h"
#include "base/arena.h"
#include "base/thread_pool.h"

namespace graft::cpu {

// Backend::linear over PackedWeights, in three passes: x is put into each form that some weight
// takes; the adapters' A products are computed; and each tile of each output gets its base product,
// its B products, its gain and its bias while it is in the cache.
void run_linear(Tensor x, std::span<const LinearOp> ops, const KernelTable& kernels,
                ThreadPool& pool, Arena& arena);

// Backend::gated_linear with the same bits, where each tile of `up` is used up while it is in the
// cache. False, with nothing done, if the ops do not cut `gate` and `up` at the same rows.
bool run_gated_linear(Tensor x, std::span<const LinearOp> ops, Tensor gate, Tensor up,
                      Activation activation, const KernelTable& kernels, ThreadPool& pool,
                      Arena& arena);

}  // namespace graft::cpu
