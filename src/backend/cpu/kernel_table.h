#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/activation.h"
#include "backend/host/delta_task.h"

// The boundary between portable code and the kernels, which are compiled once for each instruction
// set. Only plain data crosses it: a function that both sides instantiated could be taken from a
// set that the CPU lacks.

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
  kInt8,      // [16 outputs, 4 columns], unsigned
  kInt4,      // [16 outputs, 4 bytes]: columns 0 to 3 in the low nibbles, 4 to 7 in the high ones
  kCodebook,  // as kInt4
};

enum class ScaleType : std::uint8_t { kF32, kF16, kBf16 };

// A codebook as integers: table[code] is close to (codes[code] - zero) * step.
struct IntegerTable {
  std::uint8_t codes[16];
  float zero;
  float step;
  bool is_narrow;  // within 16 of 8, so that 32 products can be summed in 16 bits
};

// A panel is: scales [groups, 16], then zeros [groups, 16] if they differ, then the codes.
struct PanelMatrix {
  Encoding encoding;
  const std::byte* data;
  std::size_t panel_bytes;
  std::size_t zeros_offset;  // 0 if every zero is `common_zero`
  std::size_t codes_offset;
  int cols;        // with padding: whole lines, and if quantized a multiple of kMinBlockSize
  int group_size;  // a multiple of block_size
  int block_size;  // the columns that share an activation scale: a power of two; the last may be
                   // short
  ScaleType scale_type;
  float scale_factor;  // multiplies every scale, except FP8's
  float common_zero;
  float table[16];
  IntegerTable integer_table;
};

// One token's activations in int8, for 128 columns. A matrix of them is [slabs, tokens].
inline constexpr int kSlabCols = 128;
inline constexpr int kMinBlockSize = 16;
inline constexpr int kMaxBlockSize = kSlabCols;
inline constexpr int kRunCols = 64;
inline constexpr int kMaxOutliers = 8;
struct Int8Slab {
  struct Block {
    float scale;
    float negated_sum;  // of the codes
    // Two 16-bit sums of the codes, times -8: of columns 0 and 1 modulo 4, and of 2 and 3. They
    // cover kRunCols at most; those of the rest of a longer block are in the next entry.
    std::uint32_t centering;
  };
  std::int8_t codes[kSlabCols];
  // Values that would coarsen their block's scale have a code of 0, and are kept here instead.
  std::int32_t num_outliers;
  std::uint8_t outlier_cols[kMaxOutliers];
  float outlier_values[kMaxOutliers];
  Block blocks[kSlabCols / kMinBlockSize];
};

// sums[t, n] += the product of token t and output n, for a range of panels.
struct MatmulTask {
  const PanelMatrix* weight;
  int first_panel;
  int num_panels;
  int num_tokens;
  // For int8_matmul, the first token's first Int8Slab, and the number of tokens in its matrix.
  // For float_matmul, the first token's row, and the 32-bit words from one row to the next.
  const void* x;
  std::ptrdiff_t x_stride;
  float* sums;  // column 0 is the first output of first_panel
  std::ptrdiff_t sums_stride;
  std::byte* scratch;  // kMatmulScratchBytes, aligned to a line
};
inline constexpr std::size_t kMatmulScratchBytes = std::size_t{64} << 10;

// One head's share of a cache block is: keys [head_dim, 16 tokens], values [16 tokens, padded_dim],
// and for the 8-bit encodings float scales [16 tokens] for the keys and again for the values.
enum class KvEncoding : std::uint8_t { kF16, kE4M3, kE5M2, kInt8 };
inline constexpr int kKvBlockTokens = 16;
inline constexpr int kSpanTokens = 128;
// A cache is [bands, KV heads, blocks of the band]. A long prompt gets consecutive blocks, and each
// head then reads long runs of memory.
inline constexpr int kBandBlocks = 16;

struct KvHeadLayout {
  KvEncoding encoding;
  int head_dim;
  int padded_dim;  // a multiple of 16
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
  const float* q;  // [tokens, heads, head_dim], with `token_stride` from one token to the next
  float* out;      // likewise
  std::ptrdiff_t token_stride;
  int num_tokens;
  int num_heads;
  // The keys [begin, end) that each token sees. Neither bound decreases from a token to the next.
  const std::int32_t* begins;
  const std::int32_t* ends;
  float scale;
  float* scratch;  // 2 * (padded_dim + 1) floats for each token and head

  // kWhole takes all the spans that the tokens see. To share that among threads, some do kSpans for
  // a range each, and then one does kMerge for all. `partials` has padded_dim + 2 floats for each
  // span, token and head.
  enum class Part : std::uint8_t { kWhole, kSpans, kMerge };
  Part part;
  int first_span;  // 0 is that of begins[0]
  int num_spans;
  float* partials;
};

// What is multiplied: 4-bit codes by int8, whole bytes by int8, or float32.
enum class Multiplier : std::uint8_t { kNarrow, kWide, kFloat };

// Each kernel's contract stands at its declaration in kernels/kernels.h.
struct KernelTable {
  const char* name;
  // Whether float_matmul takes its activations as pairs of BF16 when the weight is BF16.
  bool has_bf16_dot;

  void (*int8_matmul)(const MatmulTask& task);
  void (*float_matmul)(const MatmulTask& task);
  void (*attend)(const AttentionTask& task);
  DeltaKernel delta_rule;
  std::int64_t (*run_peak)(Multiplier multiplier, int rounds);

  void (*round_to_int8)(const float* x, int count, int block_size, Int8Slab* out,
                        std::ptrdiff_t slab_stride);
  void (*round_to_bf16)(const float* x, int count, std::uint16_t* out);
  void (*round_to_f16)(const float* x, int count, std::uint16_t* out);
  void (*widen_f16)(const std::byte* halves, int count, float* out);
  void (*rms_norm)(const float* x, const float* weight, float eps, int count, float* out);
  void (*activate)(Activation activation, float* x, const float* multiplier, int count);
  float (*max)(const float* x, int count);
  double (*exp_sum)(const float* x, int count, float shift, float factor, float* out);
  void (*round_weights)(const float* values, int num_groups, std::uint8_t* codes,
                        std::uint16_t* scales);
};

}  // namespace graft::cpu
