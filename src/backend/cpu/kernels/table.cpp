#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/simd.h"

#define GRAFT_QUOTE(word) #word
#define GRAFT_NAME_OF(macro) GRAFT_QUOTE(macro)

namespace graft::cpu::GRAFT_ISA {

extern const KernelTable kKernels = {
    .name = GRAFT_NAME_OF(GRAFT_ISA),
    .has_bf16_dot = kHasBf16Dot,
    .int8_matmul = int8_matmul,
    .block_matmul = block_matmul,
    .int16_matmul = int16_matmul,
    .float_matmul = float_matmul,
    .run_epilogue = run_epilogue,
    .attend = attend,
    .attend_whole = attend_whole,
    .recurrent = {convolve, delta_rule, selective_scan},
    .run_peak = run_peak,
    .round_to_int8 = round_to_int8,
    .sum_groups = sum_groups,
    .round_to_int16 = round_to_int16,
    .round_to_bf16 = round_to_bf16,
    .round_to_f16 = round_to_f16,
    .widen_f16 = widen_f16,
    .rms_norm = rms_norm,
    .layer_norm = layer_norm,
    .activate = activate,
    .max = max_or_nan,
    .exp_sum = exp_sum,
    .round_weights = round_weights,
};

}  // namespace graft::cpu::GRAFT_ISA
