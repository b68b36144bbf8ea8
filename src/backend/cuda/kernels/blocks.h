#pragma once

#include <algorithm>

#include "backend/cuda/kernels/matmul.h"

// The layout of GGUF's block types, which tensor cores, the plain kernel and embedding lookups all
// read. Row tiles, chunks, mma steps and lanes are those of fragments.h. A chunk stores the low
// bits of its codes, then their high bits, and then its scales.
//
// Codes:  a plane of b bits gives each lane b words for each half of the chunk. The plane is
//         [loads, lanes, min(b, 4) consecutive words]. place_of_pair() gives the bits.
// Scales: each value is a pair, for rows g and g + 8. Offsets are negated minimums.
//
//           kScales            [4 groups, g] FP16 scales
//           kScalesAndOffsets  [4 groups, g] FP16 scales and offsets
//           kBytePairs         [halves, g, 2 groups] multipliers of the scale and of the offset
//           kSignedBytes       [halves, g, 4 steps] multipliers of the scale, plus kMultiplierBias
//           kNibblePairs       [halves, g, 4 steps] both multipliers, the scale's in the low nibble
//
//         After multipliers come their blocks' FP16 factors: for each g, the scales, and then the
//         offsets if there are any.
//
// With a table and kScales, this is kCodebook's layout for slots of 32 columns.

namespace graft::cuda {

inline constexpr int kChunkOctets = 16;
inline constexpr int kPlaneBytesPerBit = 256;
inline constexpr int kMultiplierBytes = 128;  // of a chunk
inline constexpr int kMultiplierBias = 128;

constexpr bool has_multipliers(BlockScales scales) { return scales >= BlockScales::kBytePairs; }

constexpr bool has_offsets(BlockScales scales) {
  return scales != BlockScales::kScales && scales != BlockScales::kSignedBytes;
}

constexpr bool has_both_multipliers(BlockScales scales) {
  return has_multipliers(scales) && has_offsets(scales);
}

constexpr int block_chunk_bytes(int bits, BlockScales scales) {
  const int per_row = has_offsets(scales) ? 4 : 2;
  return bits * kPlaneBytesPerBit +
         (has_multipliers(scales) ? kMultiplierBytes + 16 * per_row : 64 * per_row);
}

// Where a plane has two consecutive codes of a row.
struct PairPlace {
  unsigned word;       // for lane 4 * g + c, counted from the plane's start
  unsigned lane_step;  // the words from one lane to the next
  unsigned shift;      // of the first code
  unsigned code_step;  // the bits from the first code to the second
};

// The place of the first pair of an octet of a chunk, in row `row` of the tile. The octet's other
// pairs are in the next three lanes.
//
// Bytes and table indexes are in the order of the fragment. In other planes, a pair's codes are in
// the two halves of a word, and row g + 8 is four bits above row g, so that one shift serves both.
constexpr PairPlace place_of_pair(unsigned bits, bool is_table, unsigned row, unsigned octet) {
  const bool is_in_order = is_table || bits == 8;
  const unsigned field = octet * bits;
  const unsigned bit = is_in_order ? 4 * field + row / 8 * 2 * bits
                                   : field / 8 * 32 + (field & 4) * 2 + field % 4 + row / 8 * 4;
  const unsigned lane_step = std::min(bits, 4U);
  const unsigned in_load = bit / 32 & (lane_step - 1);
  return {(bit / 32 - in_load) * 32 + row % 8 * 4 * lane_step + in_load, lane_step, bit % 32,
          is_in_order ? bits : 16};
}

// The scales of an octet of a chunk, in bytes from the start of the chunk's scales.
struct ScalesPlace {
  unsigned factor;      // an offset is 4 bytes after its scale
  unsigned multiplier;  // with kBytePairs, the offset's is 2 bytes after the scale's
};

constexpr ScalesPlace place_of_scales(BlockScales scales, unsigned row, unsigned octet) {
  const unsigned factor_bytes = has_offsets(scales) ? 8 : 4;
  const unsigned factor = row % 8 * factor_bytes + row / 8 * 2;
  if (!has_multipliers(scales)) return {octet / 4 * 8 * factor_bytes + factor, 0};
  const unsigned in_half = octet & (scales == BlockScales::kBytePairs ? 4 : 6);
  return {kMultiplierBytes + factor, (octet / 8 * 8 + row % 8) * 8 + in_half + row / 8};
}

}  // namespace graft::cuda
