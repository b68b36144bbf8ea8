#pragma once

// Four lanes, which every 64-bit CPU has in some form.
#define GRAFT_LANES 4

#include "backend/cpu/kernels/simd_generic.h"

namespace graft::cpu::GRAFT_ISA {

inline constexpr int kAccumulators = 8;

// a * b of unsigned and signed bytes, with neighbours added. The sums must fit 16 bits.
GRAFT_INLINE I16 multiply_pairs(U8 a, I8 b) {
  const I16 even = as<I16>(as<U16>(a) & 0xFF) * (as<I16>(as<U16>(b) << 8) >> 8);
  const I16 odd = as<I16>(as<U16>(a) >> 8) * (as<I16>(b) >> 8);
  return even + odd;
}

// The same, added to `sums` with wraparound.
GRAFT_INLINE U16 add_pairs(U16 sums, U8 a, I8 b) { return sums + as<U16>(multiply_pairs(a, b)); }

GRAFT_INLINE I32 sum_neighbours(I16 a) {
  return (as<I32>(as<U32>(a) << 16) >> 16) + (as<I32>(a) >> 16);
}

GRAFT_INLINE U8 magnitudes(I8 a) { return a < 0 ? -as<U8>(a) : as<U8>(a); }

// Adds to each lane the dot product of its four bytes of `b`, none of them -128, with four signed
// bytes w, passed as magnitude = |w| and sign = w.
GRAFT_INLINE I32 add_signed_quads(I32 sums, U8 magnitude, I8 sign, I8 b) {
  return sums + sum_neighbours(multiply_pairs(magnitude, sign < 0 ? as<I8>(-as<U8>(b)) : b));
}

}  // namespace graft::cpu::GRAFT_ISA
