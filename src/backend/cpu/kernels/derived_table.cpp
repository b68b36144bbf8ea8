#include "backend/cpu/kernels/kernels.h"

// The table of a set that replaces a few of GRAFT_BASE_ISA's kernels. cmake/kernels.cmake defines a
// macro for each file that the set compiles. This file gets none of the set's compiler flags, so
// that any CPU can run it.

namespace graft::cpu::GRAFT_ISA {

const KernelTable& kernels() {
  static const KernelTable kTable = [] {
    KernelTable table = GRAFT_BASE_ISA::kernels();
    table.name = GRAFT_ISA_NAME;
#ifdef GRAFT_OWNS_INT8_MATMUL
    table.int8_matmul = int8_matmul;
#endif
#ifdef GRAFT_OWNS_BLOCK_MATMUL
    table.block_matmul = block_matmul;
    table.sum_groups = sum_groups;
#endif
#ifdef GRAFT_OWNS_INT16_MATMUL
    table.int16_matmul = int16_matmul;
#endif
#ifdef GRAFT_OWNS_FLOAT_MATMUL
    table.float_matmul = float_matmul;
    table.has_bf16_dot = true;
#endif
#ifdef GRAFT_OWNS_PEAK
    table.run_peak = run_peak;
#endif
    return table;
  }();
  return kTable;
}

}  // namespace graft::cpu::GRAFT_ISA
