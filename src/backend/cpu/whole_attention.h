#pragma once

#include "backend/cpu/kernel_table.h"
#include "backend/operands.h"
#include "base/arena.h"
#include "base/thread_pool.h"

namespace graft::cpu {

// Backend::whole_attention, in float32 throughout.
void run_whole_attention(const WholeAttentionOp& op, const KernelTable& kernels, ThreadPool& pool,
                         Arena& arena);

}  // namespace graft::cpu
