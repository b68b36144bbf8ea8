#pragma once

#include "backend/cpu/kernel_table.h"
#include "base/block_types.h"

// How a panel stores GGUF's block types: as a sequence of records, each with everything for its
// columns, so that a panel is one stream of memory.
//
// A record is one run of 64 columns, or for the types with blocks of 256 columns, four runs:
//
//   factors      F16 [factors, 16 outputs], padded to whole lines. For each block of the record its
//                scale, and then for each its minimum if the type has one. Two types have BF16.
//   multipliers  Only with blocks of 256 columns. For each run, its groups' scales and then their
//                minimums, padded to whole quads. Signed scales are stored plus half their range.
//   codes        For each run, its 16 quads.
//
// A quad is four consecutive values of each output, which a kernel reads as four bytes of a lane.

namespace graft::cpu {

// Quads of `bits`-bit values, split into a plane of 8, 4 or 2 low bits and one of the bits above.
// A plane of n lines has quad q in line q % n, in field q / n of each byte.
struct QuadPlanes {
  int num_quads;
  int bits;
  int low_bits = bits >= 8 ? 8 : (bits >= 4 ? 4 : 2);
  int high_bits = bits - low_bits;
  int low_lines = num_quads * low_bits / 8;
  int size_bytes = num_quads * bits / 8 * kLineBytes;
};

struct BlockLayout {
  BlockType type;
  int bits;
  int group_cols;
  int zero;  // with a table, what makes its levels unsigned
  bool has_minimums;
  bool has_table;
  int multiplier_bits;  // 0 with blocks of 32 columns

  // The integer kernels multiply by code - center, and put the difference into the minimum.
  int center = has_minimums ? 1 << (bits - 1) : zero;
  bool has_bf16_factors = needs_bf16_factors(type);
  int run_groups = kRunCols / group_cols;
  int record_runs = multiplier_bits == 0 ? 1 : 4;
  int record_blocks = multiplier_bits == 0 ? 2 : 1;
  int run_multiplier_quads = multiplier_bits == 0 ? 0 : (has_minimums && run_groups == 4 ? 2 : 1);
  int multiplier_zero = multiplier_bits == 0 || has_minimums ? 0 : 1 << (multiplier_bits - 1);
  QuadPlanes multipliers{record_runs * run_multiplier_quads, multiplier_bits};
  QuadPlanes codes{kRunCols / 4, bits};
  int multipliers_offset = (has_minimums ? record_blocks : 1) * kLineBytes;
  int codes_offset = multipliers_offset + multipliers.size_bytes;
  int record_bytes = codes_offset + record_runs * codes.size_bytes;
};

inline constexpr BlockLayout kBlockLayouts[] = {
    // type, bits, group columns, zero, minimums, table, multiplier bits
    {BlockType::kQ40, 4, 32, 8, false, false, 0},
    {BlockType::kQ41, 4, 32, 0, true, false, 0},
    {BlockType::kQ50, 5, 32, 16, false, false, 0},
    {BlockType::kQ51, 5, 32, 0, true, false, 0},
    {BlockType::kQ80, 8, 32, 128, false, false, 0},
    {BlockType::kQ2K, 2, 16, 0, true, false, 4},
    {BlockType::kQ3K, 3, 16, 4, false, false, 6},
    {BlockType::kQ4K, 4, 32, 0, true, false, 6},
    {BlockType::kQ5K, 5, 32, 0, true, false, 6},
    {BlockType::kQ6K, 6, 16, 32, false, false, 8},
    {BlockType::kIq4Nl, 4, 32, 128, false, true, 0},
    {BlockType::kIq4Xs, 4, 32, 128, false, true, 6},
    {BlockType::kMxfp4, 4, 32, 12, false, true, 0},
    {BlockType::kInt4Bf16, 4, 32, 8, true, false, 0},
};
inline constexpr int kNumBlockLayouts = sizeof kBlockLayouts / sizeof(BlockLayout);

}  // namespace graft::cpu
