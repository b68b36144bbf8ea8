#pragma once

#include <cstdint>

namespace graft::sim {

// What the simulated driver keeps in a CUtensorMap: a matrix of 16-bit values, and the box that one
// copy takes. A row of the box has 128 bytes, and is swizzled.
struct TensorMap {
  static constexpr uint32_t kMagic = 0x70616D74;
  static constexpr uint32_t kBoxCols = 64;

  uint32_t magic = kMagic;
  uint32_t box_rows = 0;
  uint64_t address = 0;
  uint64_t rows = 0;
  uint64_t cols = 0;
  uint64_t row_bytes = 0;
};

}  // namespace graft::sim
