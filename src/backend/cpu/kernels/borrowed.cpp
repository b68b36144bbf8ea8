#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/simd.h"

// A kernel set that only adds a dot-product instruction to GRAFT_BASE_ISA changes just one of the
// three large kernels. The other two would compile to the same code, so cmake/kernels.cmake leaves
// them out and this file forwards them to the base set.

namespace graft::cpu::GRAFT_BASE_ISA {

decltype(GRAFT_ISA::attend) attend;
decltype(GRAFT_ISA::int8_matmul) int8_matmul;
decltype(GRAFT_ISA::float_matmul) float_matmul;

}  // namespace graft::cpu::GRAFT_BASE_ISA

namespace graft::cpu::GRAFT_ISA {

void attend(const AttentionTask& task) { GRAFT_BASE_ISA::attend(task); }

#ifdef GRAFT_HAS_BF16_DOT
void int8_matmul(const MatmulTask& task) { GRAFT_BASE_ISA::int8_matmul(task); }
#else
void float_matmul(const MatmulTask& task) { GRAFT_BASE_ISA::float_matmul(task); }
#endif

}  // namespace graft::cpu::GRAFT_ISA
