#pragma once

// Four lanes, which every 64-bit CPU has in some form.
#define GRAFT_LANES 4

#include "backend/cpu/kernels/simd_generic.h"

namespace graft::cpu::GRAFT_ISA {

inline constexpr int kAccumulators = 8;

GRAFT_INLINE F32 multiply_add_each(F32 a, F32 b, F32 c) {
  GRAFT_UNROLL
  for (int i = 0; i < kLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

// a * b + c with a single rounding, even where the CPU has no instruction for it.
#ifdef __FP_FAST_FMAF
GRAFT_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return multiply_add_each(a, b, c); }
#else
// The product is exact in a double. Rounding the sum twice can only go wrong if the first rounding
// lands halfway between two floats. That case, and subnormals, are left to the slow fmaf().
[[gnu::noinline]] inline F32 multiply_add(F32 a, F32 b, F32 c) {
  using F64 [[gnu::vector_size(2 * kVectorBytes)]] = double;
  using U64 [[gnu::vector_size(2 * kVectorBytes)]] = std::uint64_t;
  const F64 sums = __builtin_convertvector(a, F64) * __builtin_convertvector(b, F64) +
                   __builtin_convertvector(c, F64);
  const F32 rounded = __builtin_convertvector(sums, F32);
  const U32 dropped = __builtin_convertvector(__builtin_bit_cast(U64, sums), U32) << 3;
  const I32 magnitude = as<I32>(rounded) & 0x7FFFFFFF;
  const I32 is_unsure = (dropped == 0x80000000) | ((magnitude > 0) & (magnitude <= 0x00800000));
  return as<__uint128_t>(is_unsure) == 0 ? rounded : multiply_add_each(a, b, c);
}
#endif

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
