// What the floating-point families share.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __F16C__
#include <immintrin.h>
#endif

#include "ptx/decoder.h"

namespace graft::sim {

// In the order of the modifiers .rn, .rz, .rm and .rp.
enum Rounding : int { kUnspecified = -1, kNearest, kTowardZero, kDown, kUp };

Rounding take_rounding(Decoder& decoder);

// Rejects a mul, add or sub without a rounding modifier. ptxas may fuse those into an FMA, so the
// card's bits could differ from the simulator's, and from one variant of a kernel to the next.
void forbid_fusing(const Decoder& decoder, Rounding rounding);

// A float32 source, with subnormals flushed to zero if `flush`.
Reg float_source(Decoder& decoder, size_t index, Type type, bool flush);

// Emits `handler` so that it runs in a rounding mode, followed by .ftz and .sat, into operand 0.
void emit_float(Decoder& decoder, Handler handler, Type type, const std::vector<Reg>& sources,
                Rounding rounding, bool flush, bool saturate);

// NVIDIA GPUs return one canonical NaN from float32 arithmetic, whatever the operands' payloads.
inline float canonical(float x) { return std::isnan(x) ? std::bit_cast<float>(0x7FFFFFFF) : x; }
inline double canonical(double x) { return x; }

// As in PTX, a NaN loses to a number, and -0 is less than +0.
template <typename T>
T minimum(T a, T b) {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  const T either = std::bit_cast<T>(std::bit_cast<Bits>(a) | std::bit_cast<Bits>(b));
  const T less = ((a < b) | std::isnan(b)) ? a : b;
  return a == b ? either : less;
}

template <typename T>
T maximum(T a, T b) {
  return -minimum(-a, -b);
}

inline float saturated(float x) { return x > 0 ? (x < 1 ? x : 1.0F) : 0.0F; }

// Rounds to a 16-bit float of `kind`, and returns its bits.
uint16_t round_to_half(double value, Type::Kind kind, Rounding rounding);

// Converts `count` 16-bit floats, which is a multiple of 8, to float32.
inline void widen_halves(const void* halves, float* floats, int count, bool is_bfloat) {
  const auto* bits = static_cast<const uint16_t*>(halves);
  if (is_bfloat) {
    for (int i = 0; i < count; ++i) floats[i] = std::bit_cast<float>(uint32_t{bits[i]} << 16);
    return;
  }
#ifdef __F16C__
  for (int i = 0; i < count; i += 8) {
    _mm256_storeu_ps(floats + i,
                     _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bits + i))));
  }
#else
  for (int i = 0; i < count; ++i) {
    const uint32_t magnitude = (bits[i] & 0x7FFFU) << 13;
    const float value = magnitude >= 0x0F800000 ? std::bit_cast<float>(magnitude | 0x7F800000)
                                                : std::bit_cast<float>(magnitude) * 0x1p112F;
    floats[i] = bits[i] >= 0x8000 ? -value : value;
  }
#endif
}

// The reverse, rounding to nearest. Every NaN becomes 0x7FFF.
inline void narrow_to_halves(const float* floats, void* halves, int count, bool is_bfloat) {
  auto* bits = static_cast<uint16_t*>(halves);
  if (is_bfloat) {
    for (int i = 0; i < count; ++i) {
      const auto word = std::bit_cast<uint32_t>(floats[i]);
      bits[i] = std::isnan(floats[i]) ? 0x7FFF : (word + 0x7FFF + (word >> 16 & 1)) >> 16;
    }
    return;
  }
#ifdef __F16C__
  for (int i = 0; i < count; i += 8) {
    const __m256 x = _mm256_loadu_ps(floats + i);
    const __m256 clean = _mm256_blendv_ps(x, _mm256_castsi256_ps(_mm256_set1_epi32(0x7FFFFFFF)),
                                          _mm256_cmp_ps(x, x, _CMP_UNORD_Q));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(bits + i),
                     _mm256_cvtps_ph(clean, _MM_FROUND_TO_NEAREST_INT));
  }
#else
  for (int i = 0; i < count; ++i) bits[i] = round_to_half(floats[i], Type::kHalf, kNearest);
#endif
}

// Emits a conversion of the low or high half of each lane to float32.
Reg widen_half(Decoder& decoder, Reg halves, Type::Kind kind, bool high = false);

}  // namespace graft::sim
