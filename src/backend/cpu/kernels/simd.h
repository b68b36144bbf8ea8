#pragma once

#include GRAFT_SIMD_HEADER

// Vector helpers shared by all instruction sets, built on the primitives in simd_<set>.h.

namespace graft::cpu::GRAFT_ISA {

#ifdef GRAFT_HAS_BF16_DOT
inline constexpr bool kHasBf16Dot = true;
#else
inline constexpr bool kHasBf16Dot = false;
#endif

inline constexpr float kInfinity = __builtin_inff();
inline constexpr float kLog2E = 1.44269504088896341F;

// Adding this to a small float rounds it to an integer, held in the low mantissa bits of the sum.
inline constexpr float kRoundingBias = 0x1.8p23F;

// For scalars and vectors. If `b` is NaN, the result is `a`.
template <class T>
GRAFT_INLINE constexpr T larger(T a, T b) {
  return b > a ? b : a;
}
template <class T>
GRAFT_INLINE constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

GRAFT_INLINE I32 lane_indexes() {
  I32 indexes{};
  GRAFT_UNROLL
  for (int i = 0; i < kLanes; ++i) indexes[i] = i;
  return indexes;
}

// Four signed bytes in every lane.
GRAFT_INLINE I8 splat_quad(const std::int8_t* quad) {
  return as<I8>(splat_word(load<std::uint32_t>(quad)));
}

#ifndef GRAFT_HAS_NARROWING
// The low bits of each lane. GCC would narrow to bytes lane by lane if it were asked to in one
// step.
GRAFT_INLINE LaneU16 to_u16(U32 values) { return __builtin_convertvector(values, LaneU16); }
GRAFT_INLINE LaneU8 to_u8(U32 values) { return __builtin_convertvector(to_u16(values), LaneU8); }
#endif

// One byte of each lane.
GRAFT_INLINE I32 byte_of(U32 quad, unsigned index) { return as<I32>((quad >> (8 * index)) & 0xFF); }

// A table for look_up_bytes().
GRAFT_INLINE U8 repeat_16_bytes(const std::uint8_t* bytes) {
  U32 words{};
  GRAFT_UNROLL
  for (int i = 0; i < kLanes; ++i) words[i] = load<std::uint32_t>(bytes + i % 4 * 4);
  return as<U8>(words);
}

// Combines the first half of 1, 2 or 4 parts with the second, until one is left.
template <class Part, int kCount, class Combine>
GRAFT_INLINE Part fold_parts(const Part (&parts)[kCount], Combine combine) {
  if constexpr (kCount == 1) {
    return parts[0];
  } else if constexpr (kCount == 2) {
    return combine(parts[0], parts[1]);
  } else {
    return combine(combine(parts[0], parts[2]), combine(parts[1], parts[3]));
  }
}

// Reduces a vector to four lanes: lane i of the result combines lanes i, i + 4, and so on.
template <class T, class V, class Combine>
GRAFT_INLINE auto fold_to_four(V vector, Combine combine) {
  using Four [[gnu::vector_size(16)]] = T;
  struct Parts {
    Four part[kLanes / 4];
  };
  return fold_parts(as<Parts>(vector).part, combine);
}

// Not for sums of floats, whose rounding would depend on kLanes. RowSum is for those.
template <class T, class V, class Combine>
GRAFT_INLINE T fold(V vector, Combine combine) {
  const auto four = fold_to_four<T>(vector, combine);
  return combine(combine(four[0], four[2]), combine(four[1], four[3]));
}

inline constexpr auto kAdd = [](auto a, auto b) { return a + b; };
inline constexpr auto kLarger = [](auto a, auto b) { return larger(a, b); };

// The sum of a row's consecutive vectors, with the same bits at any kLanes: there are always 16
// partial sums, of the columns that are equal modulo 16, and they are added in one order.
class RowSum {
 public:
  GRAFT_INLINE void add(F32 values) { rotate(parts_[0] + values); }
  GRAFT_INLINE void add_product(F32 a, F32 b) { rotate(multiply_add(a, b, parts_[0])); }

  // Rotating the parts only swaps the operands of these additions.
  [[nodiscard]] GRAFT_INLINE float total() const {
    return fold<float>(fold_parts(parts_, kAdd), kAdd);
  }

 private:
  static constexpr int kParts = 16 / kLanes;

  GRAFT_INLINE void rotate(F32 last) {
    GRAFT_UNROLL
    for (int i = 1; i < kParts; ++i) parts_[i - 1] = parts_[i];
    parts_[kParts - 1] = last;
  }

  F32 parts_[kParts] = {};
};

// 2^x, within 2 ulp. Results below 2^-100 are flushed to 0, so that products with them are not
// subnormal. It saturates at 2^127, and NaN stays NaN.
GRAFT_INLINE F32 exp2(F32 x) {
  const F32 bounded = smaller(larger(x, splat(-101.0F)), splat(127.0F));
  const F32 biased = bounded + kRoundingBias;
  const F32 fraction = bounded - (biased - kRoundingBias);
  // The series of exp(fraction * ln 2).
  F32 series = splat(1.5252734e-5F);
  series = multiply_add(series, fraction, splat(1.5403530e-4F));
  series = multiply_add(series, fraction, splat(1.3333558e-3F));
  series = multiply_add(series, fraction, splat(9.6181291e-3F));
  series = multiply_add(series, fraction, splat(5.5504109e-2F));
  series = multiply_add(series, fraction, splat(2.4022651e-1F));
  series = multiply_add(series, fraction, splat(6.9314718e-1F));
  series = multiply_add(series, fraction, splat(1.0F));
  const F32 power = as<F32>((as<U32>(biased) + 127) << 23);
  return x < -100.0F ? F32{} : series * power;
}

GRAFT_INLINE F32 load_f16(const void* source) { return from_f16(load<LaneU16>(source)); }
GRAFT_INLINE F32 load_bf16(const void* source) { return as<F32>(as<U32>(load_u16(source)) << 16); }
GRAFT_INLINE F32 load_e5m2(const void* source) { return from_f16(load_i8_as_16(source) << 8); }

// load_scaled_e4m3() returns the value divided by this factor: it shifts the E4M3 fields into an
// F16, whose exponent bias is larger by 8.
inline constexpr float kE4M3Factor = 256.0F;
GRAFT_INLINE F32 load_scaled_e4m3(const void* source) {
  return from_f16((load_i8_as_16(source) << 7) & 0xBF80);
}

// The same for vector number `index` of an even number at `source`. Calls for the two vectors of a
// pair share their integer instructions.
GRAFT_INLINE F32 load_scaled_e4m3(const std::byte* source, int index) {
#ifdef GRAFT_HAS_PAIRED_LOADS
  const U16 pair = (load_i8_pair_as_16(source + index / 2 * 2 * kLanes) << 7) & 0xBF80;
  return from_f16(half_of(pair, index % 2 == 1));
#else
  return load_scaled_e4m3(source + index * kLanes);
#endif
}

}  // namespace graft::cpu::GRAFT_ISA
