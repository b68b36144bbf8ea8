#pragma once

#include <algorithm>

#include "backend/cuda/kernels/matmul.h"

// The layout of weights for tensor cores, and the shapes of the blocks that read it.
//
// The data is [row tiles, chunks]. A row tile is 16 rows, and a chunk is 128 of their columns, or
// 64 if they are dense. A chunk has its codes and then its scales.
//
// Codes:  a step is 16 x 16 weights, the A operand of one instruction. Lane 4 g + c holds four
// pairs
//         of it: columns 2 c and 2 c + 1 of rows g and g + 8, then the same 8 columns further on.
//         That makes 1, 2 or 4 words a step. A chunk is [loads, lanes] of 4 consecutive words.
//         - kInt4: pair i is in nibbles i and i + 4.
//         - kCodebook: pair i is in byte i. The table is 16 low bytes, then 16 high bytes, of FP16.
//         - Otherwise the four pairs follow each other.
// Scales: a slot is 16, 32, 64 or 128 columns of one group. For each slot and each g there are the
//         FP16 scales of rows g and g + 8. The integer encodings add the two rows' zeros, as FP16,
//         each plus the offset that the decoder's codes come with.

namespace graft::cuda {

inline constexpr int kStep = 16;
inline constexpr int kChunkCols = 128;
inline constexpr int kWholeChunkShift = 3;  // the slot_shift at which a chunk is one slot
inline constexpr int kLoadBytes = 32 * 16;

// A code in the low bits of the FP16 1024 adds itself to it. So does one in bits 4 to 7 of 64.
inline constexpr int kLowCodeOffset = 1024;
inline constexpr int kHighNibbleOffset = 64;

constexpr bool has_zeros(Encoding encoding) {
  return encoding == Encoding::kInt4 || encoding == Encoding::kInt8;
}

constexpr int chunk_cols(Encoding encoding) {
  return encoding == Encoding::kScaledF16 ? kChunkCols / 2 : kChunkCols;
}

constexpr int chunk_code_bytes(Encoding encoding) {
  return kStep * chunk_cols(encoding) * bits_of(encoding) / 8;
}

constexpr int slot_bytes(Encoding encoding) {
  if (encoding == Encoding::kScaledF16) return 0;
  return has_zeros(encoding) ? kStep * 4 : kStep * 2;
}

constexpr int chunk_bytes(Encoding encoding, int slot_shift) {
  return chunk_code_bytes(encoding) + (slot_bytes(encoding) << (kWholeChunkShift - slot_shift));
}

// The columns are summed in parts of this many, which are then added in order. There are at most
// kMaxParts. Nothing but the weight's width may decide this, since it decides the bits.
inline constexpr int kMaxParts = 8;
constexpr int part_cols(int packed_cols) {
  const int num_chunks = (packed_cols + kChunkCols - 1) / kChunkCols;
  const int quarter = std::min(std::max((num_chunks + 3) / 4, 2), 8);
  return std::max(quarter, (num_chunks + kMaxParts - 1) / kMaxParts) * kChunkCols;
}

constexpr int count_parts(int packed_cols) {
  return (packed_cols + part_cols(packed_cols) - 1) / part_cols(packed_cols);
}

// A block has a warp for each row tile.
inline constexpr int kMatmulWarps = 8;
inline constexpr int kMatmulThreads = 32 * kMatmulWarps;
inline constexpr int kBlockRows = kStep * kMatmulWarps;
inline constexpr int kMinTileTokens = 8;
inline constexpr int kMaxTileTokens = 128;

constexpr int blocks_per_multiprocessor(int tile_tokens) { return tile_tokens <= 32 ? 2 : 1; }

// Shared memory starts with what the epilogue needs to know. The stages of the pipeline follow, and
// the block's results, [tokens, kResultStride], later take their place.
inline constexpr int kMatmulHeaderBytes = 2048;
inline constexpr int kResultStride = kBlockRows + 4;

// A stage holds one chunk: that of x, and then that of each row tile.
struct PipelineShape {
  int x_bytes;
  int row_tile_bytes;
  int stage_bytes;  // a multiple of the 1,024 bytes over which x is swizzled
  int num_stages;
  int num_ahead;  // how many stages are being loaded while one is multiplied
};

// The common 4-bit weights with one slot to a chunk have a loop of their own. For all others,
// stages have room for the smallest slots.
constexpr bool has_own_loop(Encoding encoding, int slot_shift) {
  return encoding == Encoding::kInt4 && slot_shift == kWholeChunkShift;
}

constexpr PipelineShape pipeline_shape(Encoding encoding, int slot_shift, int tile_tokens,
                                       bool is_wgmma) {
  const int x_bytes = tile_tokens * chunk_cols(encoding) * 2;
  const int row_tile_bytes =
      chunk_bytes(encoding, has_own_loop(encoding, slot_shift) ? slot_shift : 0);
  const int stage_bytes = (x_bytes + kMatmulWarps * row_tile_bytes + 1023) / 1024 * 1024;
  // Every GPU gives a block 99 KiB, and Hopper has 228 for a multiprocessor.
  const int budget_bytes = (is_wgmma ? 220 / blocks_per_multiprocessor(tile_tokens) : 96) * 1024;
  // wgmma may still be reading the stage before the current one.
  const int num_held = is_wgmma ? 2 : 1;
  // Four stages of 4-bit weights are the 32 KiB in flight that it takes to keep memory busy.
  const int num_ahead = std::min(std::max(budget_bytes / stage_bytes - num_held, 1), 4);
  return {x_bytes, row_tile_bytes, stage_bytes, num_held + num_ahead, num_ahead};
}

constexpr int matmul_shared_bytes(const PipelineShape& shape, int tile_tokens) {
  return kMatmulHeaderBytes +
         std::max(shape.num_stages * shape.stage_bytes, tile_tokens * kResultStride * 4);
}

}  // namespace graft::cuda
