#pragma once

#include <cstddef>
#include <cstdint>

// What the matmul kernels read from device memory. A launch works through a table of problems,
// which the host or an earlier kernel has written. Its grid is an upper bound, and spare blocks
// exit.

namespace graft::cuda {

enum class Encoding : std::uint8_t {
  kInt4,
  kInt8,
  kCodebook,
  kFp8,
  kScaledF16,  // FP16 values, and a power of two for each row
  kF16,        // this and the next two occur only in the plain layout
  kBf16,
  kF32,
};

// Eight consecutive columns of one row.
inline constexpr int kOctet = 8;

constexpr int bits_of(Encoding encoding) {
  if (encoding == Encoding::kInt4 || encoding == Encoding::kCodebook) return 4;
  if (encoding == Encoding::kInt8 || encoding == Encoding::kFp8) return 8;
  return encoding == Encoding::kF32 ? 32 : 16;
}

// A weight on the device, in one of two layouts.
//
// Plain:     `data` is [octets, rows] of octets, the last of them padded with zeros. Scales, zeros
//            and table are the canonical ones. Under kScaledF16 the rows' scales follow the data.
// Fragments: for tensor cores, as fragments.h describes. `scales` has a power of two for each row.
struct WeightView {
  const std::byte* data = nullptr;
  const float* scales = nullptr;
  const std::uint8_t* zeros = nullptr;
  const void* table = nullptr;
  const std::int32_t* groups = nullptr;  // plain: each column's group, padded to whole octets
  // Fragments: what round_rows() must be given for x, together with `packed_cols`. It may be null.
  const std::int32_t* order = nullptr;
  int rows = 0;
  int cols = 0;
  int packed_cols = 0;
  Encoding encoding = Encoding::kF32;
  bool is_fragments = false;
  bool splits_octets = false;   // plain: whether an octet may have columns of several groups
  std::uint8_t slot_shift = 0;  // fragments: 16 << slot_shift columns share a scale
};

// Tokens [begin, end) of a problem compute gain * (W x + scale * B (A x)) + bias. A null pointer
// leaves its term out. A and B are dense, and in the plain layout.
struct MatmulSegment {
  int begin = 0;
  int end = 0;   // may lie beyond the problem's tokens
  int rank = 0;  // 0 without an adapter
  float scale = 0.0F;
  const std::byte* lora_a = nullptr;
  const std::byte* lora_b = nullptr;
  const float* gain = nullptr;  // both point at the entry for the weight's first row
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
  // The HalfRows of x in the weight's column order, [num_tokens, half_cols], if it is in fragments.
  const std::uint16_t* half_x = nullptr;
  const float* half_scales = nullptr;
  float* out = nullptr;                     // [num_tokens, weight.rows]
  const MatmulSegment* segments = nullptr;  // in order, covering every token once
  int num_segments = 0;
  int num_tokens = 0;  // 0 marks a spare problem, of which nothing else is used
  int half_cols = 0;   // a multiple of 8, and at least weight.packed_cols
  // A x goes to `num_tokens` rows of scratch memory from this one on, which no other problem uses.
  int first_scratch_row = 0;
};

// Where A x is kept between the two launches. Rows are `cols` apart.
struct LowRankRows {
  float* floats;          // for plain weights
  std::uint16_t* halves;  // for weights in fragments, with a power of two for each row
  float* scales;
  int cols;  // a multiple of kLowRankTile
};

// A block of A x takes this many tokens of one segment, and this many rows of A. Segment s has the
// slots from begin / kLowRankTile + s on, which is enough for its tokens wherever they start.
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
  int num_parts;  // 1 for plain_low_rank, which needs neither of the two above
};

// A block of the plain kernels takes 32 rows and up to 32 tokens. Its warps share the columns.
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

// The kernels matmul_mma_N and matmul_wgmma_N, whose blocks take N tokens. The grid is
// [bands * num_row_blocks * band_tiles * num_parts, problems]: the blocks that run together take a
// band of token tiles and a few blocks of rows, so that both stay in the L2 cache.
struct MatmulArgs {
  const MatmulProblem* problems;
  LowRankRows low_rank;
  float* partial_sums;  // a tile for each block, if there are several parts
  int* counters;        // one for each `num_parts` blocks
  int num_row_blocks;
  int band_tiles;
  int num_parts;  // 1 if a block sums all parts of the columns itself
  // A few problems of known heights, such as q, k and v, may share one row of the grid, so that the
  // shorter ones leave no spare blocks. Problem i + 1 then starts at this row block. 0 is unused.
  int joined_starts[kMaxJoinedProblems - 1];
};

}  // namespace graft::cuda
