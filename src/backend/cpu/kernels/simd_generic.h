#pragma once

#include "backend/cpu/kernels/simd_types.h"

// The vector layer's conversions and table look-ups in portable form, without intrinsics.

namespace graft::cpu::GRAFT_ISA {

GRAFT_INLINE I32 load_i8(const void* source) {
  return __builtin_convertvector(load<LaneI8>(source), I32);
}
GRAFT_INLINE I32 load_u8(const void* source) {
  return __builtin_convertvector(load<LaneU8>(source), I32);
}
GRAFT_INLINE I32 load_u16(const void* source) {
  return __builtin_convertvector(load<LaneU16>(source), I32);
}
GRAFT_INLINE LaneU16 load_i8_as_16(const void* source) {
  return as<LaneU16>(__builtin_convertvector(load<LaneI8>(source), LaneI16));
}

GRAFT_INLINE F32 from_f16(LaneU16 halves) {
  const U32 bits = __builtin_convertvector(halves, U32);
  const I32 magnitude = as<I32>(bits & 0x7FFF);
  const I32 normal = ((magnitude << 13) + (112 << 23)) | ((magnitude >= 0x7C00) & 0x7F800000);
  const I32 subnormal = as<I32>(to_float(magnitude) * 0x1p-24F);
  return as<F32>(as<U32>(magnitude < 0x0400 ? subnormal : normal) | ((bits & 0x8000) << 16));
}

// Rounds to nearest even. Too large a value becomes infinite.
GRAFT_INLINE LaneU16 to_f16(F32 values) {
  const U32 magnitude = as<U32>(values) & 0x7FFFFFFF;
  const U32 normal = (magnitude - (112U << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
  // One ulp of 0.5F equals the spacing of F16 subnormals, so adding 0.5F does the rounding.
  const U32 subnormal = as<U32>(as<F32>(magnitude) + 0.5F) - as<std::uint32_t>(0.5F);
  const U32 finite = magnitude < (113U << 23) ? subnormal : normal;
  const U32 special = magnitude > 0x7F800000 ? splat_word(0x7E00) : splat_word(0x7C00);
  const U32 fields = magnitude < (143U << 23) ? finite : special;
  return __builtin_convertvector(fields | ((as<U32>(values) >> 16) & 0x8000), LaneU16);
}

// Bit i is set if a[i] > b[i].
GRAFT_INLINE unsigned lanes_above(F32 a, F32 b) {
  unsigned bits = 0;
  for (int i = 0; i < kLanes; ++i) bits |= static_cast<unsigned>(a[i] > b[i]) << i;
  return bits;
}

GRAFT_INLINE U32 high_halves(const void* source) { return load<U32>(source) & 0xFFFF0000; }

// Keeps the compiler from loading a value again for each of its uses.
GRAFT_INLINE U8 in_register(U8 value) { return value; }

// Puts a pair of values for each lane into the order that add_int16_dot() takes for `a`.
GRAFT_INLINE I16 prepare_int16_pairs(I16 pairs) { return pairs; }

// Adds to each lane, with wraparound, the products of its pairs of `a` and of `b`. Every lane of
// `b` must be the same.
GRAFT_INLINE I32 add_int16_dot(I32 sums, I16 a, I16 b) {
  const I32 low = (as<I32>(as<U32>(a) << 16) >> 16) * int{b[0]};
  const I32 high = (as<I32>(a) >> 16) * int{b[1]};
  return as<I32>(as<U32>(sums) + as<U32>(low) + as<U32>(high));
}

// table[index] for each byte, where every 16 bytes of `table` are the same.
GRAFT_INLINE U8 look_up_bytes(U8 table, U8 indexes) {
  U8 result{};
  for (int i = 0; i < kVectorBytes; ++i) result[i] = table[indexes[i]];
  return result;
}

// table[index % 16] for each lane.
GRAFT_INLINE F32 look_up_floats(const float* table, U32 indexes) {
  F32 result{};
  for (int i = 0; i < kLanes; ++i) result[i] = table[indexes[i] % 16];
  return result;
}

}  // namespace graft::cpu::GRAFT_ISA
