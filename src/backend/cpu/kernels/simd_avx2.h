#pragma once

// AVX2 with FMA and F16C, with or without AVX-VNNI. simd_generic.h and simd_portable.h say what
// each function does.
#define GRAFT_LANES 8
#ifdef __AVXVNNI__
#define GRAFT_HAS_INT8_DOT
#endif

#include <immintrin.h>

#include "backend/cpu/kernels/simd_types.h"

namespace graft::cpu::GRAFT_ISA {

inline constexpr int kAccumulators = 12;

GRAFT_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }

GRAFT_INLINE I32 load_i8(const void* source) {
  return as<I32>(_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(source))));
}
GRAFT_INLINE I32 load_u8(const void* source) {
  return as<I32>(_mm256_cvtepu8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(source))));
}
GRAFT_INLINE I32 load_u16(const void* source) {
  return as<I32>(_mm256_cvtepu16_epi32(as<__m128i>(load<LaneU16>(source))));
}
GRAFT_INLINE LaneU16 load_i8_as_16(const void* source) {
  return as<LaneU16>(_mm_cvtepi8_epi16(_mm_loadl_epi64(static_cast<const __m128i*>(source))));
}

GRAFT_INLINE F32 from_f16(LaneU16 halves) { return _mm256_cvtph_ps(as<__m128i>(halves)); }

GRAFT_INLINE LaneU16 to_f16(F32 values) {
  return as<LaneU16>(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

GRAFT_INLINE unsigned lanes_above(F32 a, F32 b) { return _mm256_movemask_ps(as<F32>(a > b)); }

// The mask stays in memory, since a full tile leaves no register for it.
GRAFT_INLINE U32 high_halves(const void* source) {
  static constexpr U32 kMask = U32{} + 0xFFFF0000;
  U32 words;
  asm("vmovdqu %1, %0\n\tvpand %2, %0, %0"
      : "=&x"(words)
      : "m"(*static_cast<const __m256i_u*>(source)), "m"(kMask));
  return words;
}

GRAFT_INLINE U8 in_register(U8 value) {
  asm("" : "+x"(value));
  return value;
}

GRAFT_INLINE U8 look_up_bytes(U8 table, U8 indexes) {
  return as<U8>(_mm256_shuffle_epi8(as<__m256i>(table), as<__m256i>(indexes)));
}

GRAFT_INLINE F32 look_up_floats(const float* table, U32 indexes) {
  const F32 low = _mm256_permutevar8x32_ps(load<F32>(table), as<__m256i>(indexes));
  const F32 high = _mm256_permutevar8x32_ps(load<F32>(table + kLanes), as<__m256i>(indexes));
  return _mm256_blendv_ps(low, high, as<F32>(indexes << 28));
}

// The accumulating steps are inline assembly because GCC otherwise reassociates the additions and
// runs out of registers.

GRAFT_INLINE I16 prepare_int16_pairs(I16 pairs) { return pairs; }

GRAFT_INLINE I32 add_int16_dot(I32 sums, I16 a, I16 b) {
#ifdef GRAFT_HAS_INT8_DOT
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
#else
  I32 products;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(a), "x"(b));
#endif
  return sums;
}

#ifdef GRAFT_HAS_INT8_DOT
// Without the prefix, the assembler would choose AVX-512's encoding, which these CPUs lack.
GRAFT_INLINE I32 add_int8_dot(I32 sums, U8 a, I8 b) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
  return sums;
}
#else
GRAFT_INLINE U16 add_pairs(U16 sums, U8 a, I8 b) {
  U16 products;
  asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(a), "x"(b));
  return sums;
}

GRAFT_INLINE I32 add_signed_quads(I32 sums, U8 magnitude, I8 sign, I8 b) {
  I32 products;
  asm("vpsignb %3, %4, %1\n\tvpmaddubsw %1, %2, %1\n\tvpmaddwd %5, %1, %1\n\tvpaddd %1, %0, %0"
      : "+x"(sums), "=&x"(products)
      : "x"(magnitude), "x"(sign), "x"(b), "xm"(I16{} + 1));
  return sums;
}

GRAFT_INLINE I32 sum_neighbours(I16 a) {
  return as<I32>(_mm256_madd_epi16(as<__m256i>(a), _mm256_set1_epi16(1)));
}

GRAFT_INLINE U8 magnitudes(I8 a) { return as<U8>(_mm256_abs_epi8(as<__m256i>(a))); }
#endif

}  // namespace graft::cpu::GRAFT_ISA
