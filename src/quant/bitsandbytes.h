#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include "quant/canonical.h"

namespace graft {

// A 4-bit weight as bitsandbytes stores it: W flattened row-major, in blocks that may span rows.
struct FlatBlocks {
  std::span<const std::byte> codes;  // two to a byte, the first in the high half
  std::vector<float> absmax;         // one for each block
  int block_size = 0;
  std::array<float, 16> table{};
};

CodebookForm codebook_form(const FlatBlocks& blocks, int rows, int cols);

}  // namespace graft
