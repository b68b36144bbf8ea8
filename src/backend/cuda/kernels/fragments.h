#pragma once

#include <algorithm>

#include "backend/cuda/kernels/blocks.h"
#include "backend/cuda/kernels/matmul.h"

// The fragment layout of weights for tensor cores, and the thread block shapes that read it.
//
// The data is [row tiles, chunks]. A row tile is 16 rows. A chunk is 128 columns of a row tile, or
// 64 for a dense weight, and stores its codes followed by its scales.
//
// Codes:  an mma step is 16 x 16 weights, the A operand of one instruction. Lane 4 * g + c holds
//         four pairs of weights: columns 2c and 2c + 1 of row g and of row g + 8, then columns
//         2c + 8 and 2c + 9 of the same rows. That is 1, 2 or 4 words per lane and step. A chunk's
//         codes are [loads, lanes, 4 consecutive words].
//         - kInt4: pair i is in nibbles i and i + 4.
//         - kCodebook: pair i is in byte i. The FP16 table is its 16 low bytes, then its 16 high.
//         - Otherwise the four pairs are consecutive.
// Scales: a slot is 16, 32, 64 or 128 columns of one quantization group. For each slot and each g,
//         the chunk stores the FP16 scales of rows g and g + 8. In the integer encodings, the two
//         rows' FP16 zero points follow, each plus the offset that unpacking adds to its codes.
//
// The chunks of GGUF's block types are described in blocks.h.

namespace graft::cuda {

inline constexpr int kStep = 16;
inline constexpr int kChunkCols = 128;
inline constexpr int kWholeChunkShift = 3;  // the slot_shift at which a chunk is one slot
inline constexpr int kLoadBytes = 32 * 16;
inline constexpr int kHalfTableBytes = 32;

// Unpacking converts integers to FP16 with an OR. A code ORed into the low bits of FP16 1024 gives
// 1024 + code, and a code ORed into bits 4 to 7 of FP16 64 gives 64 + code.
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

// Bounds on the chunks that one main loop reads. Of kOtherBlocks, Q6_K's are the largest.
constexpr int most_chunk_bytes(Encoding encoding, int least_slot_shift) {
  if (encoding == Encoding::kBlocks4) return block_chunk_bytes(4, BlockScales::kBytePairs);
  if (encoding == Encoding::kBlocks8) return block_chunk_bytes(8, BlockScales::kScales);
  if (encoding == Encoding::kOtherBlocks) return block_chunk_bytes(6, BlockScales::kSignedBytes);
  return chunk_bytes(encoding, least_slot_shift);
}

constexpr int least_chunk_bytes(Encoding encoding) {
  if (encoding == Encoding::kBlocks4) return 4 * kPlaneBytesPerBit;
  if (encoding == Encoding::kBlocks8) return 8 * kPlaneBytesPerBit;
  return encoding == Encoding::kOtherBlocks ? 2 * kPlaneBytesPerBit : chunk_code_bytes(encoding);
}

// The K dimension is summed in at most kMaxParts parts of part_cols() columns, which are then added
// in order. The split determines the rounding, so it must depend only on the weight's width.
inline constexpr int kMaxParts = 8;
constexpr int part_cols(int packed_cols) {
  const int num_chunks = (packed_cols + kChunkCols - 1) / kChunkCols;
  const int quarter = std::min(std::max((num_chunks + 3) / 4, 2), 8);
  return std::max(quarter, (num_chunks + kMaxParts - 1) / kMaxParts) * kChunkCols;
}

constexpr int count_parts(int packed_cols) {
  return (packed_cols + part_cols(packed_cols) - 1) / part_cols(packed_cols);
}

// A block multiplies with a warp for each row tile.
inline constexpr int kMatmulWarps = 8;
inline constexpr int kMatmulThreads = 32 * kMatmulWarps;
inline constexpr int kBlockRows = kStep * kMatmulWarps;
inline constexpr int kMinTileTokens = 8;
inline constexpr int kMaxTileTokens = 128;

constexpr int blocks_per_multiprocessor(int tile_tokens) { return tile_tokens <= 32 ? 2 : 1; }

// In a stage of shared memory, x is stored as panels of [tokens, kPanelCols].
inline constexpr int kPanelCols = 64;

// A stage holds one chunk of columns: first x, then the weights of each row tile.
struct PipelineShape {
  int x_bytes;
  int row_tile_bytes;
  int stage_bytes;  // a multiple of the 1,024 bytes over which x is swizzled
  int num_stages;   // of matmul_mma_N, which multiplies one while it loads the others
};

// The common case, kInt4 with one scale slot per chunk, has a specialized main loop. All other
// loops size their stages for the smallest slots (slot_shift 0), which take the most bytes.
constexpr bool has_own_loop(Encoding encoding, int slot_shift) {
  return encoding == Encoding::kInt4 && slot_shift == kWholeChunkShift;
}

constexpr PipelineShape pipeline_shape(Encoding encoding, int slot_shift, int tile_tokens) {
  const int x_bytes = tile_tokens * chunk_cols(encoding) * 2;
  const int row_tile_bytes =
      most_chunk_bytes(encoding, has_own_loop(encoding, slot_shift) ? slot_shift : 0);
  const int stage_bytes = (x_bytes + kMatmulWarps * row_tile_bytes + 1023) / 1024 * 1024;
  // Every supported GPU allows a thread block 99 KiB of shared memory.
  constexpr int kBudgetBytes = 99 * 1024;
  // Four stages of 4-bit weights put 32 KiB in flight, as needed to saturate memory bandwidth.
  const int num_ahead = std::min(std::max(kBudgetBytes / stage_bytes - 1, 1), 4);
  return {x_bytes, row_tile_bytes, stage_bytes, 1 + num_ahead};
}

// matmul_wgmma_N has two more warps, which copy. In the widest tile they are padded to a group of
// four, since only a whole group can give its registers to the others.
constexpr int hopper_matmul_threads(int tile_tokens) {
  return kMatmulThreads + 32 * (tile_tokens == kMaxTileTokens ? 4 : 2);
}

constexpr int hopper_blocks_per_multiprocessor(int tile_tokens) {
  return tile_tokens <= 16 ? 2 : 1;
}

// Its shared memory starts with two mbarriers for each stage.
inline constexpr int kHopperHeaderBytes = 1024;
inline constexpr int kMaxHopperStages = 16;

}  // namespace graft::cuda
