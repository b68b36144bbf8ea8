#pragma once

#include "backend/cpu/kernel_table.h"

// The files of this folder are compiled once for each instruction set, with GRAFT_ISA as their
// namespace and GRAFT_SIMD_HEADER as their vector layer. They use no function of the standard
// library but memcpy. No kernel allocates or starts a thread.
//
// Every set gives the same bits, except where a BF16 dot product is used. So a sum across lanes is
// either of integers or a RowSum, and no instruction is approximate.

#ifdef GRAFT_BASE_ISA
namespace graft::cpu::GRAFT_BASE_ISA {
const KernelTable& kernels();
}
#endif

namespace graft::cpu::GRAFT_ISA {

const KernelTable& kernels();

// sums[t, n] += sum over blocks of (x_scale * w_scale) * sum over k of x_code * (w_code - zero).
//
// Takes:    kInt4, kInt8 and kCodebook weights; any number of tokens and panels.
// Accuracy: the inner sum is an exact integer, so it may be tiled freely. Each block, and after
//           each slab each of its outliers, then adds one multiply-add, in order, so a token's
//           result does not depend on the other tokens.
void int8_matmul(const MatmulTask& task);

// sums[t, n] += sum over runs of x_scale * sum over the run's groups of
//               (w_scale * sum over k of x_code * w_level - w_minimum * sum over k of x_code).
//
// Takes:    kBlocks weights, and x rounded in blocks of kRunCols and then given to sum_groups().
// Accuracy: as int8_matmul. The float operations are the same for one token as for many.
void block_matmul(const MatmulTask& task);

// Replaces the `blocks` of one token's slabs with an entry for each of the weight's groups.
void sum_groups(const PanelMatrix& weight, Int8Slab* x, std::ptrdiff_t slab_stride);

// Writes columns [begin, end), in whole runs, of a kBlocks panel as a kF32 panel. It is exact.
void decode_blocks(const PanelMatrix& weight, const std::byte* panel, int begin, int end,
                   std::byte* out);

// sums[t, n] += sum over slabs of (x_scale * w_scale) * sum over k of x_code * w_code.
//
// Takes:    kInt16 weights; any number of tokens and panels. With VNNI it does twice as many
//           products in an instruction as float32 does.
// Accuracy: the inner sum is an exact integer. Each slab then adds one multiply-add, in order.
void int16_matmul(const MatmulTask& task);

// Quantizes a token or a weight's row, of an even length, to int16. A slab's scale follows from its
// Euclidean norm, so that no dot product of two slabs overflows 32 bits. The error is 0.01% of the
// slab's root mean square, half of F16's. A slab that holds a NaN or an infinity gets a NaN scale.
void round_to_int16(const float* x, int count, Int16Slab* out, std::ptrdiff_t slab_stride);

// sums[t, n] += sum over k of x[t, k] * W[n, k], with W decoded to float32.
//
// Takes:    every encoding but kInt16; any number of tokens and panels.
// Accuracy: one multiply-add for each column, in order. A BF16 dot product takes 2 or 32 at a time.
void float_matmul(const MatmulTask& task);

// Softmax attention over a paged cache that already holds every key that the queries see.
//
// Accuracy: each span of kSpanTokens keys, fixed by absolute position, gives a maximum, a sum and
//           a weighted value, and the spans are merged in order. A key that a query cannot see adds
//           an exact zero, so the result does not depend on which queries share a task, nor on
//           whether the task is done in parts.
void attend(const AttentionTask& task);

// Bidirectional softmax attention without a cache.
//
// Accuracy: a query's sums run over its keys in order, and are rescaled at each multiple of
//           kWholeSpanKeys. A key out of reach adds an exact zero, so the result does not depend on
//           which queries share a task.
void attend_whole(const WholeAttentionTask& task);

// The gated delta rule for one head.
//
// Accuracy: each sum is one chain of multiply-adds along the key's channels, and the state is all
//           that passes from one token to the next, so a sequence may be cut anywhere.
void delta_rule(const DeltaTask& task);

// Mamba-2's selective scan for one head.
//
// Accuracy: as delta_rule. A token goes through the same operations whichever tokens share its pass
//           over the state.
void selective_scan(const ScanTask& task);

// One token of a depthwise convolution: the bias, one multiply-add for each tap, the activation.
void convolve(const ConvTask& task);

// Runs the matmuls' inner step without streaming from memory, to measure their peak throughput.
// Returns the number of multiply-adds done.
std::int64_t run_peak(Multiplier multiplier, int rounds);

// Quantizes one token to int8, with a scale for each block. `count` is a multiple of kMinBlockSize.
// Outliers, values above 8 times the token's mean magnitude, stay in float32, up to kMaxOutliers
// per slab: trained models have a few, and including them in the scale would raise the error
// severalfold. A block that holds a NaN or an infinity gets a NaN scale.
void round_to_int8(const float* x, int count, int block_size, Int8Slab* out,
                   std::ptrdiff_t slab_stride);

// The remaining row kernels take any `count`.
void round_to_bf16(const float* x, int count, std::uint16_t* out);
void round_to_f16(const float* x, int count, std::uint16_t* out);
void widen_f16(const std::byte* halves, int count, float* out);
void rms_norm(const float* x, const float* weight, float eps, int count, float* out);
void layer_norm(const LayerNormTask& task);
void run_epilogue(const EpilogueTask& task);
// `multiplier` may be null.
void activate(Activation activation, float* x, const float* multiplier, int count);

// See LogitsMath for the contracts of these two.
float max_or_nan(const float* x, int count);
double exp_sum(const float* x, int count, float shift, float factor, float* out);

// Quantizes finite weights to 8-bit codes with a zero point of 128, in groups of kMaxBlockSize. A
// group's scale is BF16, rounded up so that no code overflows.
void round_weights(const float* values, int num_groups, std::uint8_t* codes, std::uint16_t* scales);

}  // namespace graft::cpu::GRAFT_ISA
