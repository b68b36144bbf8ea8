#pragma once

// Arm's Advanced SIMD with the dot product of Armv8.2. simd_generic.h and simd_portable.h say
// what each function does.
#define GRAFT_LANES 4
#define GRAFT_HAS_INT8_DOT
#define GRAFT_INT8_DOT_IS_SIGNED

#include <arm_neon.h>

#include "backend/cpu/kernels/simd_types.h"

namespace graft::cpu::GRAFT_ISA {

inline constexpr int kAccumulators = 24;

// When `a` is known at compile time to be a broadcast, use the by-element form of fmla. Otherwise
// GCC materializes the broadcast in many tiles, and copies their accumulators between registers.
GRAFT_INLINE F32 multiply_add(F32 a, F32 b, F32 c) {
  const U32 bits = as<U32>(a);
  const std::uint32_t differences = (bits[0] ^ bits[1]) | (bits[0] ^ bits[2]) | (bits[0] ^ bits[3]);
  if (!__builtin_constant_p(differences) || differences != 0) return vfmaq_f32(c, a, b);
  asm("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(c) : "w"(b), "w"(bits[0]));
  return c;
}

// Loads four bytes into the low half of a 64-bit register.
GRAFT_INLINE uint32x2_t load_quad(const void* source) {
  return uint32x2_t{load<std::uint32_t>(source)};
}

GRAFT_INLINE LaneU16 load_i8_as_16(const void* source) {
  return as<LaneU16>(vget_low_s16(vmovl_s8(as<int8x8_t>(load_quad(source)))));
}
GRAFT_INLINE I32 load_i8(const void* source) {
  return vmovl_s16(as<int16x4_t>(load_i8_as_16(source)));
}
GRAFT_INLINE I32 load_u8(const void* source) {
  return as<I32>(vmovl_u16(vget_low_u16(vmovl_u8(as<uint8x8_t>(load_quad(source))))));
}
GRAFT_INLINE I32 load_u16(const void* source) { return as<I32>(vmovl_u16(load<LaneU16>(source))); }

GRAFT_INLINE F32 from_f16(LaneU16 halves) { return vcvt_f32_f16(as<float16x4_t>(halves)); }
GRAFT_INLINE LaneU16 to_f16(F32 values) { return as<LaneU16>(vcvt_f16_f32(values)); }

GRAFT_INLINE unsigned lanes_above(F32 a, F32 b) {
  return vaddvq_u32(as<U32>(a > b) & U32{1, 2, 4, 8});
}

GRAFT_INLINE U32 high_halves(const void* source) { return load<U32>(source) & 0xFFFF0000; }

GRAFT_INLINE U8 in_register(U8 value) { return value; }

GRAFT_INLINE U8 look_up_bytes(U8 table, U8 indexes) { return vqtbl1q_u8(table, indexes); }

GRAFT_INLINE F32 look_up_floats(const float* table, U32 indexes) {
  const U32 offsets = (indexes & 15) * 0x04040404 + 0x03020100;  // of each entry's four bytes
  const uint8x16x4_t bytes = vld1q_u8_x4(reinterpret_cast<const std::uint8_t*>(table));
  return as<F32>(vqtbl4q_u8(bytes, as<U8>(offsets)));
}

GRAFT_INLINE I16 prepare_int16_pairs(I16 pairs) {
  return I16{pairs[0], pairs[2], pairs[4], pairs[6], pairs[1], pairs[3], pairs[5], pairs[7]};
}

GRAFT_INLINE I32 add_int16_dot(I32 sums, I16 a, I16 b) {
  asm("smlal %0.4s, %1.4h, %2.h[0]\n\tsmlal2 %0.4s, %1.8h, %2.h[1]"
      : "+&w"(sums)
      : "w"(a), "x"(as<U32>(b)[0]));
  return sums;
}

// Adds to each lane the products of its four bytes of `a` and of `b`, whose lanes must all be the
// same. The instruction takes one lane of `b`, so the caller's broadcast is never made.
GRAFT_INLINE I32 add_int8_dot(I32 sums, I8 a, I8 b) {
  asm("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sums) : "w"(a), "w"(as<U32>(b)[0]));
  return sums;
}

}  // namespace graft::cpu::GRAFT_ISA
