#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/activation.h"
#include "backend/host/recurrent_tasks.h"

// The boundary between portable code and the kernels, which are compiled once for each instruction
// set. Only plain data crosses it: if both sides instantiated the same function, the linker could
// keep the copy built for an instruction set that the CPU lacks.

namespace graft::cpu {

// A weight is stored in panels of 16 outputs, one to each float lane. A panel's codes are a
// sequence of 64-byte lines, each with the next few columns of all 16 outputs.
inline constexpr int kPanelRows = 16;
inline constexpr int kLineBytes = 64;
// How far ahead of its reading a kernel prefetches.
inline constexpr int kPrefetchBytes = 1024;

enum class Encoding : std::uint8_t {
  kF32,       // a line is [16 outputs]
  kF16,       // [2 columns, 16 outputs]
  kBf16,      // [16 outputs, 2 columns]
  kFp8,       // [4 columns, 16 outputs]
  kInt16,     // as kBf16, signed, with a float32 scale for each kInt16SlabCols columns
  kInt8,      // [16 outputs, 4 columns], unsigned
  kInt4,      // [16 outputs, 4 bytes]: columns 0 to 3 in the low nibbles, 4 to 7 in the high ones
  kCodebook,  // as kInt4
  kBlocks,    // as block_layout.h says
};

enum class ScaleType : std::uint8_t { kF32, kF16, kBf16 };

// A codebook as integers: table[code] is close to (codes[code] - zero) * step.
struct IntegerTable {
  std::uint8_t codes[16];
  float zero;
  float step;
  bool is_narrow;  // all codes are in 8 +/- 16, so a 16-bit sum holds 32 products
};

// A panel holds scales [groups, 16], then zero points [groups, 16] if they vary, then codes.
// That of kBlocks is described by `block_layout`, `cols` and `integer_table.codes` alone.
struct PanelMatrix {
  Encoding encoding;
  const std::byte* data;
  std::size_t panel_bytes;
  std::size_t zeros_offset;  // 0 if every zero is `common_zero`
  std::size_t codes_offset;
  int cols;        // with padding: whole lines, and if quantized a multiple of kMinBlockSize
  int group_size;  // a multiple of block_size
  int block_size;  // columns per activation scale, a power of two; the last block may be short
  ScaleType scale_type;
  float scale_factor;  // multiplies every scale, except FP8's
  float common_zero;
  float table[16];
  IntegerTable integer_table;
  int block_layout;  // the index in kBlockLayouts
};

// A slab is 128 columns of one token's activations, quantized to int8. A matrix of activations is
// laid out as [slabs, tokens].
inline constexpr int kSlabCols = 128;
inline constexpr int kMinBlockSize = 16;
inline constexpr int kMaxBlockSize = kSlabCols;
inline constexpr int kRunCols = 64;
inline constexpr int kMaxOutliers = 8;
struct Int8Slab {
  struct Block {
    float scale;
    float negated_sum;  // of the codes
    // The initial value of NarrowDot's accumulators: two 16-bit sums of the codes, times -8, one
    // over columns 0 and 1 modulo 4 and one over columns 2 and 3. They cover at most kRunCols
    // columns; the sums for the rest of a longer block are in the next entry of `blocks`.
    // After sum_groups(), the entries are the weight's groups, and this centers its codes.
    std::uint32_t centering;
  };
  std::int8_t codes[kSlabCols];
  // Outliers, which would inflate their block's scale, get a code of 0 and are stored here instead.
  std::int32_t num_outliers;
  std::uint8_t outlier_cols[kMaxOutliers];
  float outlier_values[kMaxOutliers];
  Block blocks[kSlabCols / kMinBlockSize];
};

// The same for int16, which needs no outliers. Rows of weights are rounded in the same way.
inline constexpr int kInt16SlabCols = 256;
struct Int16Slab {
  float scale;
  std::int16_t codes[kInt16SlabCols];
};

// sums[t, n] += dot(x[t], weight[n]), for the outputs n in a range of panels.
struct MatmulTask {
  const PanelMatrix* weight;
  int first_panel;
  int num_panels;
  int num_tokens;
  // For the integer matmuls, `x` is the first token's first slab and `x_stride` is the
  // number of tokens in the [slabs, tokens] matrix. For float_matmul, `x` is the first token's row
  // and `x_stride` is the row stride in 32-bit words.
  const void* x;
  std::ptrdiff_t x_stride;
  float* sums;  // column 0 is the first output of first_panel
  std::ptrdiff_t sums_stride;
  std::byte* scratch;  // kMatmulScratchBytes, aligned to a line
  // Null, or where the caller will write the results, which the kernel may prefetch.
  const float* destination;
  std::ptrdiff_t destination_stride;
  // For int8_matmul: null, or the same codes with a second integer table, whose product is added.
  const PanelMatrix* second_pass;
};
inline constexpr std::size_t kMatmulScratchBytes = std::size_t{64} << 10;

// out[t, i] = activation(gain[i] * sums[t, i] + bias[i]) * multipliers[t, i]. A null pointer leaves
// its term out, and `out` may be `sums`.
struct EpilogueTask {
  const float* sums;
  const float* multipliers;
  std::ptrdiff_t stride;  // of both
  int num_tokens;
  int count;
  const float* gain;
  const float* bias;
  Activation activation;
  float* out;
  std::ptrdiff_t out_stride;
};

// One row of a LayerNormOp. `residual` and `bias` may be null.
struct LayerNormTask {
  const float* x;
  const float* residual;
  const float* weight;
  const float* bias;
  float eps;
  int count;
  float* out;
};

// One head's share of a cache block is: keys [head_dim, 16 tokens], values [16 tokens, padded_dim],
// and for the 8-bit encodings float scales [16 tokens] for the keys and again for the values. A
// latent cache leaves out the values, which are the keys' first channels.
enum class KvEncoding : std::uint8_t { kF16, kE4M3, kE5M2, kInt8 };
inline constexpr int kKvBlockTokens = 16;
inline constexpr int kSpanTokens = 128;
// The cache is laid out as [bands, KV heads, kBandBlocks blocks]. A long prompt gets consecutive
// blocks, so each head reads long contiguous runs of memory.
inline constexpr int kBandBlocks = 16;

struct KvHeadLayout {
  KvEncoding encoding;
  int head_dim;
  int value_dim;       // less than head_dim in a latent cache
  int padded_dim;      // value_dim, rounded up to a multiple of 16
  int padded_key_dim;  // likewise head_dim
  std::size_t values_offset;
  std::size_t scales_offset;
  std::size_t size_bytes;
  std::size_t band_bytes;
};

// The queries of one KV head, for tokens that all lie in one cache block.
struct AttentionTask {
  const KvHeadLayout* layout;
  const std::byte* cache;  // this head in block 0
  const std::int32_t* block_table;
  const float* q;               // [tokens, heads, head_dim]
  float* out;                   // [tokens, heads, value_dim]
  std::ptrdiff_t token_stride;  // in heads: from one token to the next in q, out and sinks
  int num_tokens;
  int num_heads;
  // Token t sees keys [begins[t], ends[t]). Neither bound decreases from one token to the next.
  const std::int32_t* begins;
  const std::int32_t* ends;
  float scale;
  float score_cap;     // 0 for none
  const float* sinks;  // null, or [tokens, heads]
  float* scratch;      // padded_key_dim + padded_dim + 2 floats for each token and head
  // Null unless the cache is latent. Scratch for a span's values, [kSpanTokens, padded_dim].
  std::byte* latent_values;

  // Keys are processed in spans of kSpanTokens. A kWhole task handles every span that the tokens
  // see. To split the keys among threads, several kSpans tasks each write a range of spans to
  // `partials`, and one kMerge task then combines them. `partials` has padded_dim + 2 floats for
  // each span, token and head.
  enum class Part : std::uint8_t { kWhole, kSpans, kMerge };
  Part part;
  int first_span;  // span 0 is the one that contains key begins[0]
  int num_spans;
  float* partials;
};

// Some queries of one head of one group of a WholeAttentionOp. The pointers are to the head's
// channels in the group's first row, from which queries and keys are counted.
inline constexpr int kWholeBlockQueries = 64;
inline constexpr int kWholeSpanKeys = 64;
struct WholeAttentionTask {
  const float* q;
  const float* k;
  const float* v;
  float* out;
  std::ptrdiff_t q_stride;  // and that of `out`
  std::ptrdiff_t kv_stride;
  int head_dim;
  int padded_dim;  // rounded up to a multiple of 16
  int first_query;
  int end_query;
  int num_keys;
  int reach;  // at most num_keys
  float scale;
  const float* distance_bias;  // null, or [2 * max_bias_distance + 1]
  int max_bias_distance;
  float* scratch;  // [2 * padded_dim + kWholeSpanKeys, kWholeBlockQueries], aligned to a line
};

// The operand types: 4-bit codes by int8, 8-bit codes by int8, or float32 by float32.
enum class Multiplier : std::uint8_t { kNarrow, kWide, kFloat };

// Each kernel's contract stands at its declaration in kernels/kernels.h.
struct KernelTable {
  const char* name;
  // Whether float_matmul takes its activations as pairs of BF16 when the weight is BF16.
  bool has_bf16_dot;

  void (*int8_matmul)(const MatmulTask& task);
  void (*block_matmul)(const MatmulTask& task);
  void (*int16_matmul)(const MatmulTask& task);
  void (*float_matmul)(const MatmulTask& task);
  void (*run_epilogue)(const EpilogueTask& task);
  void (*attend)(const AttentionTask& task);
  void (*attend_whole)(const WholeAttentionTask& task);
  RecurrentKernels recurrent;
  std::int64_t (*run_peak)(Multiplier multiplier, int rounds);

  void (*round_to_int8)(const float* x, int count, int block_size, Int8Slab* out,
                        std::ptrdiff_t slab_stride);
  void (*sum_groups)(const PanelMatrix& weight, Int8Slab* x, std::ptrdiff_t slab_stride);
  void (*round_to_int16)(const float* x, int count, Int16Slab* out, std::ptrdiff_t slab_stride);
  void (*round_to_bf16)(const float* x, int count, std::uint16_t* out);
  void (*round_to_f16)(const float* x, int count, std::uint16_t* out);
  void (*widen_f16)(const std::byte* halves, int count, float* out);
  void (*rms_norm)(const float* x, const float* weight, float eps, int count, float* out);
  void (*layer_norm)(const LayerNormTask& task);
  void (*activate)(Activation activation, float* x, const float* multiplier, int count);
  float (*max)(const float* x, int count);
  double (*exp_sum)(const float* x, int count, float shift, float factor, float* out);
  void (*round_weights)(const float* values, int num_groups, std::uint8_t* codes,
                        std::uint16_t* scales);
};

}  // namespace graft::cpu
