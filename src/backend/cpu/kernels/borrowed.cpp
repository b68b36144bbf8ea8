#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/simd.h"

// A kernel set that only adds a dot-product instruction to GRAFT_BASE_ISA changes either the
// integer matmuls or the float one. The other large kernels would compile to the same code, so
// cmake/kernels.cmake leaves them out and this file forwards them to the base set.

namespace graft::cpu::GRAFT_BASE_ISA {

decltype(GRAFT_ISA::attend) attend;
decltype(GRAFT_ISA::attend_whole) attend_whole;
decltype(GRAFT_ISA::int8_matmul) int8_matmul;
decltype(GRAFT_ISA::block_matmul) block_matmul;
decltype(GRAFT_ISA::sum_groups) sum_groups;
decltype(GRAFT_ISA::decode_blocks) decode_blocks;
decltype(GRAFT_ISA::float_matmul) float_matmul;

}  // namespace graft::cpu::GRAFT_BASE_ISA

namespace graft::cpu::GRAFT_ISA {

void attend(const AttentionTask& task) { GRAFT_BASE_ISA::attend(task); }

void attend_whole(const WholeAttentionTask& task) { GRAFT_BASE_ISA::attend_whole(task); }

void decode_blocks(const PanelMatrix& weight, const std::byte* panel, int begin, int end,
                   std::byte* out) {
  GRAFT_BASE_ISA::decode_blocks(weight, panel, begin, end, out);
}

#ifdef GRAFT_HAS_BF16_DOT
void int8_matmul(const MatmulTask& task) { GRAFT_BASE_ISA::int8_matmul(task); }
void block_matmul(const MatmulTask& task) { GRAFT_BASE_ISA::block_matmul(task); }
void sum_groups(const PanelMatrix& weight, Int8Slab* x, std::ptrdiff_t slab_stride) {
  GRAFT_BASE_ISA::sum_groups(weight, x, slab_stride);
}
#else
void float_matmul(const MatmulTask& task) { GRAFT_BASE_ISA::float_matmul(task); }
#endif

}  // namespace graft::cpu::GRAFT_ISA
