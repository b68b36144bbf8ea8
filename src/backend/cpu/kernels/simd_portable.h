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

// a, negated where `sign` is negative. The result where `sign` is zero does not matter.
GRAFT_INLINE I8 apply_sign(I8 a, I8 sign) { return sign < 0 ? as<I8>(-as<U8>(a)) : a; }

}  // namespace graft::cpu::GRAFT_ISA
