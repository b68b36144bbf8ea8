#pragma once

#include "backend/cpu/kernels/tiles.h"

// A matrix unit, AMX or Arm's i8mm, multiplies several tokens by several outputs in one
// instruction. Each has a class MatrixUnit, which lives for one task:
//
//   MatrixUnit(num_tokens, block_size)  for kMinUnitTokens or more, and blocks of 32 to 128 columns
//   multiply(UnitSlab, work)            gives the exact sum of x_code * w_code over each block
//
// multiply() calls work(block, for_each) for tiles of at most kTokens consecutive tokens, where
// for_each(use) calls use(token, vector, sums). A tile's blocks come in order, before another
// tile's.

namespace graft::cpu::GRAFT_ISA {

// With fewer tokens, most of a unit's work would be padding or rearranging the weights.
inline constexpr int kMinUnitTokens = 8;
inline constexpr int kMinUnitBlockSize = 32;
inline constexpr int kUnitVectors = kMaxTilePanels * kPanelVectors;

// One slab of kMaxTilePanels panels. Its codes are unsigned bytes, in lines as those of kInt8.
struct UnitSlab {
  const Int8Slab* x;
  const std::byte* codes;
  std::ptrdiff_t panel_stride_bytes;
  std::ptrdiff_t line_stride_bytes;
  int cols;  // a multiple of the block size, or of kRunCols
};

}  // namespace graft::cpu::GRAFT_ISA
