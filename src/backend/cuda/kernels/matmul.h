#pragma once

#include <cstddef>
#include <cstdint>

// The structures that the matmul kernels read from device memory. A launch is a grouped matmul over
// a table of problems, which the host or an earlier kernel has written. The grid is an upper bound,
// and thread blocks with no work exit.

namespace graft::cuda {

enum class Encoding : std::uint8_t {
  kInt4,
  kInt8,
  kCodebook,  // also the block types IQ4_NL and MXFP4
  kFp8,
  kBlocks4,      // Q4_0 and Q4_K
  kBlocks8,      // Q8_0
  kOtherBlocks,  // the other block types
  kScaledF16,    // FP16 values with a power-of-two scale per row
  kF16,          // kF16, kBf16 and kF32 occur only in the plain layout
  kBf16,
  kF32,
};

// An octet is eight consecutive columns of one row.
inline constexpr int kOctet = 8;

// Not for block types, whose BlockLayout has their bits.
constexpr int bits_of(Encoding encoding) {
  if (encoding == Encoding::kInt4 || encoding == Encoding::kCodebook) return 4;
  if (encoding == Encoding::kInt8 || encoding == Encoding::kFp8) return 8;
  return encoding == Encoding::kF32 ? 32 : 16;
}

// blocks.h describes each.
enum class BlockScales : std::uint8_t {
  kScales,
  kScalesAndOffsets,
  kBytePairs,
  kSignedBytes,
  kNibblePairs,
};

// How a block type is packed.
struct alignas(8) BlockLayout {
  std::uint16_t chunk_bytes = 0;
  std::uint8_t low_bits = 0;   // 2, 4 or 8
  std::uint8_t high_bits = 0;  // 0, 1 or 2
  // What tensor cores subtract from each code: the type's zero point, or the middle code if its
  // minimums have multipliers.
  std::uint8_t center = 0;
  BlockScales scales = BlockScales::kScales;
  bool has_table = false;
  bool has_bf16_factors = false;  // in place of FP16; never for tensor cores
};

// A weight on the device, in one of two layouts.
//
// Plain:     `data` is [ceil(cols / 8), rows, 8], padded with zeros. Scales, zeros and table are as
//            in the canonical weight. With kScaledF16, the per-row scales follow the data.
// Fragments: for tensor cores, as fragments.h describes. `scales` is a power of two per row.
//
// Block types are laid out as blocks.h describes in either case, with a power of two per row and an
// FP16 table, and `is_fragments` says only which kernel multiplies by them.
struct WeightView {
  const std::byte* data = nullptr;
  const float* scales = nullptr;
  const std::uint8_t* zeros = nullptr;
  const void* table = nullptr;
  const std::int32_t* groups = nullptr;  // plain: each column's group, padded to whole octets
  // Fragments and block types: x's column for each of `packed_cols`, as in round_rows(), or null.
  const std::int32_t* order = nullptr;
  int rows = 0;
  int cols = 0;
  int packed_cols = 0;
  Encoding encoding = Encoding::kF32;
  bool is_fragments = false;
  bool splits_octets = false;   // plain: whether an octet may have columns of several groups
  std::uint8_t slot_shift = 0;  // fragments: 16 << slot_shift columns share a scale
  BlockLayout blocks;

  [[nodiscard]] constexpr bool has_blocks() const { return blocks.chunk_bytes != 0; }
};

// Tokens [begin, end) of a problem compute gain * (W x + scale * B (A x)) + bias. A null pointer
// leaves its term out. A and B are dense, and in the plain layout.
struct MatmulSegment {
  int begin = 0;
  int end = 0;   // may lie beyond the problem's tokens
  int rank = 0;  // the LoRA rank, or 0 without an adapter
  float scale = 0.0F;
  const std::byte* lora_a = nullptr;
  const std::byte* lora_b = nullptr;
  const float* gain = nullptr;  // gain and bias point at the entry for the weight's first row
  const float* bias = nullptr;
  Encoding a_encoding = Encoding::kF32;
  Encoding b_encoding = Encoding::kF32;
};

// One weight times consecutive rows of x. Every pointer is to the first of those rows.
struct MatmulProblem {
  WeightView weight;
  // [num_tokens, weight.cols]. It is read only if the weight is plain, or if it has both a column
  // order and an adapter.
  const float* x = nullptr;
  // For a fragment-layout weight: x as HalfRows in its column order, [num_tokens, half_cols].
  const std::uint16_t* half_x = nullptr;
  const float* half_scales = nullptr;
  float* out = nullptr;                     // [num_tokens, weight.rows]
  const MatmulSegment* segments = nullptr;  // in order, covering every token once
  int num_segments = 0;
  int num_tokens = 0;  // 0 marks an unused problem, whose other members are ignored
  int half_cols = 0;   // a multiple of 8, and at least weight.packed_cols
  // A x is stored in scratch rows [first_scratch_row, first_scratch_row + num_tokens), which no
  // other problem may use.
  int first_scratch_row = 0;
  // half_x is row `half_row` of the launch's rounded input number `half_input`.
  int half_input = 0;
  int half_row = 0;
};

// Scratch memory that holds A x between the LoRA shrink and the matmul. The row stride is `cols`.
struct LowRankRows {
  float* floats;          // for plain weights
  std::uint16_t* halves;  // for fragment-layout weights, with a power-of-two scale per row
  float* scales;
  int cols;  // a multiple of kLowRankTile
};

// A thread block of the LoRA shrink takes up to kLowRankTile tokens of one segment and kLowRankTile
// rows of A. Each such token tile has an index, its slot. The slots of segment s start at begin /
// kLowRankTile + s, which leaves every segment enough slots however it is aligned.
inline constexpr int kLowRankTile = 32;
inline constexpr int kLowRankThreads = 256;
inline constexpr int kLowRankPartCols = 1024;

// The kernels plain_low_rank and low_rank. The grid is [slots * rank tiles * parts, problems].
struct LowRankArgs {
  const MatmulProblem* problems;
  LowRankRows out;
  float* partial_sums;  // [scratch rows, num_parts, out.cols]
  int* counters;        // [problems, num_slots]
  int num_slots;
  int num_parts;  // 1 for plain_low_rank, which uses neither partial_sums nor counters
};

// A thread block of the plain kernels takes 32 rows and up to 32 tokens. Its warps split K.
inline constexpr int kPlainTile = 32;
inline constexpr int kPlainMaxWarps = 8;
inline constexpr int kPlainSharedBytesPerWarp = kPlainTile * kPlainTile * sizeof(float);

// The kernel plain_matmul. The grid is [row tiles * num_token_tiles, problems].
struct PlainMatmulArgs {
  const MatmulProblem* problems;
  LowRankRows low_rank;
  int tile_tokens;
  int num_token_tiles;
};

inline constexpr int kMaxJoinedProblems = 4;

// Arguments of matmul_mma_N, whose work items take N tokens. The items are in the order [problems,
// num_bands, num_row_blocks, band_tiles, num_parts], where a band is `band_tiles` consecutive token
// tiles. So concurrent items read one band of x and a few row blocks of the weight, and both stay
// in L2.
struct MatmulArgs {
  const MatmulProblem* problems;
  LowRankRows low_rank;
  float* partial_sums;  // with split-K, one output tile per work item
  int* counters;        // with split-K, one per work item and warp
  int num_bands;
  int num_row_blocks;
  int band_tiles;
  int num_parts;  // the split-K factor; 1 if each item sums all of K
  // A few problems whose row counts the host knows, such as q, k and v, may be joined as one, so
  // that the smaller ones leave no spare items. Problem i + 1 then starts at row block
  // joined_starts[i]. Unused entries are 0.
  int joined_starts[kMaxJoinedProblems - 1];
};

// A CUtensorMap.
struct alignas(64) TensorMap {
  std::uint64_t opaque[16];
};

inline constexpr int kMaxHalfInputs = 4;

// Arguments of matmul_wgmma_N. Its thread blocks take the work items in turns.
struct HopperMatmulArgs {
  TensorMap inputs[kMaxHalfInputs];  // with boxes of one panel: N tokens and kPanelCols columns
  MatmulArgs common;
  int num_items;
  int num_stages;
  int stage_bytes;
};

}  // namespace graft::cuda
