#pragma once

// AVX-512 with AMX's tile instructions. A template argument is the number of a tile register.
#define GRAFT_HAS_TILES

#include "backend/cpu/kernels/simd_avx512.h"

namespace graft::cpu::GRAFT_ISA {

// These are inline assembly because GCC's intrinsics take only literal tile numbers, and do not
// declare the memory that they read.

GRAFT_INLINE void configure_tiles(const void* config) {
  asm volatile("ldtilecfg (%0)" : : "r"(config) : "memory");
}

GRAFT_INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int kTile>
GRAFT_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

template <int kTile>
GRAFT_INLINE void load_tile(const void* rows, std::ptrdiff_t stride_bytes) {
  asm volatile("tileloadd (%1,%2,1), %%tmm%c0"
               :
               : "i"(kTile), "r"(rows), "r"(stride_bytes)
               : "memory");
}

template <int kTile>
GRAFT_INLINE void store_tile(void* rows, std::ptrdiff_t stride_bytes) {
  asm volatile("tilestored %%tmm%c0, (%1,%2,1)"
               :
               : "i"(kTile), "r"(rows), "r"(stride_bytes)
               : "memory");
}

// sums[m, n] += sum over k of dot(a[m, k], b[k, n]), where each element is four bytes: signed in
// `a`, and unsigned in `b`.
template <int kSums, int kA, int kB>
GRAFT_INLINE void add_int8_tile_product() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kA), "i"(kB));
}

// The same where each element is two BF16 values, and the sums are float32.
template <int kSums, int kA, int kB>
GRAFT_INLINE void add_bf16_tile_product() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kA), "i"(kB));
}

}  // namespace graft::cpu::GRAFT_ISA
