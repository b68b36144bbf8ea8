#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

// The compiler's vector types at a width of GRAFT_LANES floats. Their operators need no intrinsics;
// operations that have no operator are in simd_<set>.h.

#define GRAFT_INLINE [[gnu::always_inline]] inline
#define GRAFT_LAMBDA __attribute__((always_inline))
#define GRAFT_UNROLL _Pragma("GCC unroll 16")

namespace graft::cpu::GRAFT_ISA {

inline constexpr int kLanes = GRAFT_LANES;
inline constexpr int kVectorBytes = kLanes * 4;

using F32 [[gnu::vector_size(kVectorBytes)]] = float;
using I32 [[gnu::vector_size(kVectorBytes)]] = std::int32_t;
using U32 [[gnu::vector_size(kVectorBytes)]] = std::uint32_t;
using I16 [[gnu::vector_size(kVectorBytes)]] = std::int16_t;
using U16 [[gnu::vector_size(kVectorBytes)]] = std::uint16_t;
using I8 [[gnu::vector_size(kVectorBytes)]] = std::int8_t;
using U8 [[gnu::vector_size(kVectorBytes)]] = std::uint8_t;

// One narrower value for each float lane.
using LaneU16 [[gnu::vector_size(kLanes * 2)]] = std::uint16_t;
using LaneI16 [[gnu::vector_size(kLanes * 2)]] = std::int16_t;
using LaneU8 [[gnu::vector_size(kLanes)]] = std::uint8_t;
using LaneI8 [[gnu::vector_size(kLanes)]] = std::int8_t;

template <class To, class From>
GRAFT_INLINE To as(From from) {
  return __builtin_bit_cast(To, from);
}

template <class T>
GRAFT_INLINE T load(const void* source) {
  T value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class T>
GRAFT_INLINE void store(void* destination, T value) {
  std::memcpy(destination, &value, sizeof value);
}

// Subtracting zero changes no float, not even a negative zero, so only the broadcast is left.
GRAFT_INLINE F32 splat(float value) { return value - F32{}; }
GRAFT_INLINE U32 splat_word(std::uint32_t value) { return value + U32{}; }

GRAFT_INLINE F32 to_float(I32 value) { return __builtin_convertvector(value, F32); }

}  // namespace graft::cpu::GRAFT_ISA
