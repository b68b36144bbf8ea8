#pragma once

#include "backend/cpu/kernel_table.h"
#include "backend/cpu/kernels/tiles.h"

// Dot-product policies, which sum x * (code - kCenter) exactly over up to kMaxCols columns, four
// columns per lane at a time. NarrowDot takes 4-bit codes and narrow tables; WideDot takes any
// byte. `x` holds the same four bytes in every lane.

namespace graft::cpu::GRAFT_ISA {

#ifdef GRAFT_HAS_INT8_DOT

// kOffset is 0 or 128.
template <class Bytes, std::uint8_t kOffset>
struct QuadDot {
  using Sums = I32;
  using Codes = Bytes;
  static constexpr int kCenter = kOffset;
  static constexpr int kMaxCols = kMaxBlockSize;
  static constexpr int kMaxTokens = kMaxTileTokens;

  GRAFT_INLINE static Sums start(const Int8Slab::Block& /*block*/) { return Sums{}; }
  GRAFT_INLINE static Codes prepare(U8 codes) { return as<Codes>(codes ^ kOffset); }
  GRAFT_INLINE static Sums add(Sums sums, Codes codes, I8 x) {
    return add_int8_dot(sums, codes, x);
  }
  GRAFT_INLINE static I32 finish(Sums sums) { return sums; }
};

#ifdef GRAFT_INT8_DOT_IS_SIGNED
// Narrow codes are below 128, so they read the same as signed bytes.
using NarrowDot = QuadDot<I8, 0>;
using WideDot = QuadDot<I8, 128>;
#else
using NarrowDot = QuadDot<U8, 0>;
using WideDot = NarrowDot;
#endif

#else

// Accumulates in 16 bits, which halves the multiply instructions. The accumulators start at -8 *
// sum(x), which centers the codes. They may wrap on the way, but the final magnitude is at most 2 *
// 16 * 8 * 127, which fits.
struct NarrowDot {
  using Sums = U16;
  using Codes = U8;
  static constexpr int kCenter = 8;
  static constexpr int kMaxCols = kRunCols;
  static constexpr int kMaxTokens = kMaxTileTokens;

  GRAFT_INLINE static Sums start(const Int8Slab::Block& block) {
    return as<U16>(splat_word(block.centering));
  }
  GRAFT_INLINE static Codes prepare(U8 codes) { return codes; }
  GRAFT_INLINE static Sums add(Sums sums, Codes codes, I8 x) { return add_pairs(sums, codes, x); }
  GRAFT_INLINE static I32 finish(Sums sums) { return sum_neighbours(as<I16>(sums)); }
};

// The sum of two unsigned-by-signed byte products could saturate 16 bits, so this computes |c| *
// (sign(c) * x), where c = code - 128.
struct WideDot {
  using Sums = I32;
  struct Codes {
    I8 centered;
    U8 magnitude;
  };
  static constexpr int kCenter = 128;
  static constexpr int kMaxCols = kMaxBlockSize;
  static constexpr int kMaxTokens = kMaxTileTokens < 4 ? kMaxTileTokens : 4;

  GRAFT_INLINE static Sums start(const Int8Slab::Block& /*block*/) { return Sums{}; }
  GRAFT_INLINE static Codes prepare(U8 codes) {
    const I8 centered = as<I8>(codes ^ 0x80);
    return {centered, magnitudes(centered)};
  }
  GRAFT_INLINE static Sums add(Sums sums, const Codes& codes, I8 x) {
    return add_signed_quads(sums, codes.magnitude, codes.centered, x);
  }
  GRAFT_INLINE static I32 finish(Sums sums) { return sums; }
};

#endif

}  // namespace graft::cpu::GRAFT_ISA
