#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/simd.h"

namespace graft::cpu::GRAFT_ISA {

constexpr KernelTable kTable = {
    .name = GRAFT_ISA_NAME,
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

const KernelTable& kernels() { return kTable; }

}  // namespace graft::cpu::GRAFT_ISA
