#pragma once

// The stand-in for simd_amx.h: that for AVX-512, with tile instructions that run on a model.
#define GRAFT_HAS_TILES

#include "support/simd_wide.h"
#include "support/tile_model.h"

namespace graft::cpu::GRAFT_ISA {

inline test::TileModel& tiles() { return test::TileModel::of_this_thread(); }

inline void configure_tiles(const void* config) { tiles().ldtilecfg(config); }
inline void release_tiles() { tiles().tilerelease(); }

template <int kTile>
void zero_tile() {
  tiles().tilezero(kTile);
}

template <int kTile>
void load_tile(const void* rows, std::ptrdiff_t stride_bytes) {
  tiles().tileloadd(kTile, rows, stride_bytes);
}

template <int kTile>
void store_tile(void* rows, std::ptrdiff_t stride_bytes) {
  tiles().tilestored(kTile, rows, stride_bytes);
}

template <int kSums, int kA, int kB>
void add_int8_tile_product() {
  tiles().tdpbsud(kSums, kA, kB);
}

template <int kSums, int kA, int kB>
void add_bf16_tile_product() {
  tiles().tdpbf16ps(kSums, kA, kB);
}

}  // namespace graft::cpu::GRAFT_ISA
