#pragma once

#include "backend/cpu/kernels/simd.h"

namespace graft::cpu::GRAFT_ISA {

inline constexpr int kMaxTileRows = 16;
inline constexpr int kMaxTileRowBytes = 64;

// The shapes of AMX's registers, as configure_tiles() reads them.
//
// Each call of a kernel configures the tiles and releases them. It can thus run on any thread,
// whatever else uses AMX there, and an idle thread has no tiles for the system to save.
struct TileConfig {
  std::uint8_t palette = 1;
  std::uint8_t reserved[15] = {};
  std::uint16_t row_bytes[16] = {};
  std::uint8_t rows[16] = {};

  // A tile with no rows stays unused.
  GRAFT_INLINE void shape(int tile, int num_rows, int bytes) {
    rows[tile] = static_cast<std::uint8_t>(num_rows);
    row_bytes[tile] = static_cast<std::uint16_t>(num_rows > 0 ? bytes : 0);
  }
};
static_assert(sizeof(TileConfig) == 64);

}  // namespace graft::cpu::GRAFT_ISA
