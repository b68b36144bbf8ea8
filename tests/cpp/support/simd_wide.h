#pragma once

// A plain C++ stand-in for the AVX-512 vector layer, with the same width, register count and dot
// products. Kernels built on it follow their AVX-512 code paths on any CPU with FMA.
#define GRAFT_LANES 16
#define GRAFT_HAS_INT8_DOT
#define GRAFT_HAS_BF16_DOT

#include "backend/cpu/kernels/simd_generic.h"

namespace graft::cpu::GRAFT_ISA {

inline constexpr int kAccumulators = 24;

// The one instruction that it needs. The portable set's emulation would double its time to compile.
GRAFT_INLINE F32 multiply_add(F32 a, F32 b, F32 c) {
  using Four [[gnu::vector_size(16)]] = float;
  struct Quarters {
    Four four[4];
  };
  auto sums = as<Quarters>(c);
  GRAFT_UNROLL
  for (int i = 0; i < 4; ++i) {
    const Four left = as<Quarters>(a).four[i];
    const Four right = as<Quarters>(b).four[i];
#ifdef __x86_64__
    asm("vfmadd231ps %2, %1, %0" : "+x"(sums.four[i]) : "x"(left), "x"(right));
#else
    asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(sums.four[i]) : "w"(left), "w"(right));
#endif
  }
  return as<F32>(sums);
}

[[gnu::noinline]] inline I32 add_int8_dot(I32 sums, U8 a, I8 b) {
  for (int i = 0; i < kVectorBytes; ++i) sums[i / 4] += a[i] * b[i];
  return sums;
}

[[gnu::noinline]] inline F32 add_bf16_dot(F32 a, F32 b, F32 sums) {
  sums += as<F32>(as<U32>(a) & 0xFFFF0000) * as<F32>(as<U32>(b) & 0xFFFF0000);
  return sums + as<F32>(as<U32>(a) << 16) * as<F32>(as<U32>(b) << 16);
}

}  // namespace graft::cpu::GRAFT_ISA
