#pragma once

// AVX-512 F, BW, DQ and VL, with or without VNNI and BF16. simd_generic.h and simd_portable.h say
// what each function does.
#define GRAFT_LANES 16
#define GRAFT_HAS_NARROWING
#ifdef __AVX512VNNI__
#define GRAFT_HAS_INT8_DOT
#endif
#ifdef __AVX512BF16__
#define GRAFT_HAS_BF16_DOT
#endif

#include <immintrin.h>

#include "backend/cpu/kernels/simd_types.h"

namespace graft::cpu::GRAFT_ISA {

inline constexpr int kAccumulators = 24;

// GCC 12 warns about the unmasked intrinsics. The masked ones give the same instructions.
inline constexpr __mmask16 kAllLanes = 0xFFFF;

GRAFT_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }

GRAFT_INLINE I32 load_i8(const void* source) {
  return as<I32>(_mm512_maskz_cvtepi8_epi32(kAllLanes, as<__m128i>(load<LaneU8>(source))));
}
GRAFT_INLINE I32 load_u8(const void* source) {
  return as<I32>(_mm512_maskz_cvtepu8_epi32(kAllLanes, as<__m128i>(load<LaneU8>(source))));
}
GRAFT_INLINE I32 load_u16(const void* source) {
  return as<I32>(_mm512_maskz_cvtepu16_epi32(kAllLanes, as<__m256i>(load<LaneU16>(source))));
}
GRAFT_INLINE LaneU16 load_i8_as_16(const void* source) {
  return as<LaneU16>(_mm256_cvtepi8_epi16(as<__m128i>(load<LaneU8>(source))));
}

#define GRAFT_HAS_PAIRED_LOADS
GRAFT_INLINE U16 load_i8_pair_as_16(const void* source) {
  return as<U16>(_mm512_cvtepi8_epi16(load<__m256i>(source)));
}
GRAFT_INLINE LaneU16 half_of(U16 pair, bool is_second) {
  return as<LaneU16>(is_second ? _mm512_maskz_extracti64x4_epi64(0xFF, as<__m512i>(pair), 1)
                               : _mm512_maskz_extracti64x4_epi64(0xFF, as<__m512i>(pair), 0));
}

GRAFT_INLINE F32 from_f16(LaneU16 halves) {
  return _mm512_maskz_cvtph_ps(kAllLanes, as<__m256i>(halves));
}

GRAFT_INLINE LaneU16 to_f16(F32 values) {
  return as<LaneU16>(_mm512_maskz_cvtps_ph(kAllLanes, values, _MM_FROUND_TO_NEAREST_INT));
}

GRAFT_INLINE LaneU16 to_u16(U32 values) {
  return as<LaneU16>(_mm512_maskz_cvtepi32_epi16(kAllLanes, as<__m512i>(values)));
}
GRAFT_INLINE LaneU8 to_u8(U32 values) {
  return as<LaneU8>(_mm512_maskz_cvtepi32_epi8(kAllLanes, as<__m512i>(values)));
}

GRAFT_INLINE unsigned lanes_above(F32 a, F32 b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }

GRAFT_INLINE U32 high_halves(const void* source) { return load<U32>(source) & 0xFFFF0000; }

GRAFT_INLINE U8 in_register(U8 value) {
  asm("" : "+v"(value));
  return value;
}

GRAFT_INLINE U8 look_up_bytes(U8 table, U8 indexes) {
  return as<U8>(_mm512_shuffle_epi8(as<__m512i>(table), as<__m512i>(indexes)));
}

GRAFT_INLINE F32 look_up_floats(const float* table, U32 indexes) {
  return _mm512_maskz_permutexvar_ps(kAllLanes, as<__m512i>(indexes), load<F32>(table));
}

// The accumulating steps are inline assembly because GCC spills accumulators around the intrinsics.

GRAFT_INLINE I16 prepare_int16_pairs(I16 pairs) { return pairs; }

GRAFT_INLINE I32 add_int16_dot(I32 sums, I16 a, I16 b) {
#ifdef GRAFT_HAS_INT8_DOT
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#else
  I32 products;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(a), "v"(b));
#endif
  return sums;
}

#ifdef GRAFT_HAS_INT8_DOT
// Adds to each lane the products of its four unsigned bytes of `a` and signed bytes of `b`.
GRAFT_INLINE I32 add_int8_dot(I32 sums, U8 a, I8 b) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}
#else
GRAFT_INLINE U16 add_pairs(U16 sums, U8 a, I8 b) {
  U16 products;
  asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(a), "v"(b));
  return sums;
}

GRAFT_INLINE I32 sum_neighbours(I16 a) {
  return as<I32>(_mm512_madd_epi16(as<__m512i>(a), _mm512_set1_epi16(1)));
}

GRAFT_INLINE U8 magnitudes(I8 a) { return as<U8>(_mm512_abs_epi8(as<__m512i>(a))); }

GRAFT_INLINE I32 add_signed_quads(I32 sums, U8 magnitude, I8 sign, I8 b) {
  const auto x = as<__m512i>(b);
  const __m512i signed_x =
      _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(as<__m512i>(sign)), __m512i{}, x);
  const I32 products =
      sum_neighbours(as<I16>(_mm512_maddubs_epi16(as<__m512i>(magnitude), signed_x)));
  asm("vpaddd %1, %0, %0" : "+v"(sums) : "v"(products));
  return sums;
}
#endif

#ifdef GRAFT_HAS_BF16_DOT
// Adds to each lane the products of the two BF16 values that `a` and `b` each hold there.
GRAFT_INLINE F32 add_bf16_dot(F32 a, F32 b, F32 sums) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}
#endif

}  // namespace graft::cpu::GRAFT_ISA
