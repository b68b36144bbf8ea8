#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <limits>

// Conversions between float and the 16- and 8-bit floats. Narrowing rounds to nearest, ties to
// even.

namespace graft {

template <class T>
T load_unaligned(const void* source) {
  T value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

inline float bf16_to_float(std::uint16_t bits) {
  return std::bit_cast<float>(std::uint32_t{bits} << 16);
}

inline std::uint16_t float_to_bf16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  if ((bits & 0x7FFFFFFFU) > 0x7F800000U) return 0x7FC0;
  return static_cast<std::uint16_t>((bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16);
}

// Free of branches and subnormal arithmetic, so loops over it vectorize and take constant time.
inline float f16_to_float(std::uint16_t bits) {
  const std::int32_t magnitude = bits & 0x7FFF;
  const std::int32_t is_special = -static_cast<std::int32_t>(magnitude >= 0x7C00);
  const std::int32_t is_subnormal = -static_cast<std::int32_t>(magnitude < 0x0400);
  const std::int32_t normal = ((magnitude << 13) + (112 << 23)) | (is_special & 0x7F800000);
  const auto subnormal = std::bit_cast<std::int32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  const auto result = (subnormal & is_subnormal) | (normal & ~is_subnormal);
  return std::bit_cast<float>(static_cast<std::uint32_t>(result) | ((bits & 0x8000U) << 16));
}

// The exponent and mantissa fields of a finite `magnitude` >= 0 in a narrower IEEE-like format.
template <int kMantissaBits, int kBias>
std::uint32_t round_magnitude(float magnitude) {
  constexpr int kDropped = 23 - kMantissaBits;
  constexpr std::uint32_t kSmallestNormal = std::uint32_t{128 - kBias} << 23;
  const auto bits = std::bit_cast<std::uint32_t>(magnitude);
  if (bits < kSmallestNormal) {
    // One ulp of kMagic equals the narrow format's subnormal spacing, so the addition rounds.
    constexpr std::uint32_t kMagic = kSmallestNormal + (std::uint32_t{kDropped} << 23);
    return std::bit_cast<std::uint32_t>(magnitude + std::bit_cast<float>(kMagic)) - kMagic;
  }
  const std::uint32_t rebiased = bits - (std::uint32_t{127 - kBias} << 23);
  return (rebiased + (1U << (kDropped - 1)) - 1U + ((bits >> kDropped) & 1U)) >> kDropped;
}

// Overflows to infinity.
inline std::uint16_t float_to_f16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7FFFFFFFU;
  const std::uint32_t fields =
      magnitude > 0x7F800000U
          ? 0x7E00U
          : std::min(round_magnitude<10, 15>(std::bit_cast<float>(magnitude)), 0x7C00U);
  return static_cast<std::uint16_t>(((bits >> 16) & 0x8000U) | fields);
}

inline float e4m3_to_float(std::uint8_t bits) {
  if ((bits & 0x7F) == 0x7F) return std::numeric_limits<float>::quiet_NaN();
  const auto as_f16 = static_cast<std::uint16_t>(((bits & 0x80) << 8) | ((bits & 0x7F) << 7));
  return f16_to_float(as_f16) * 256.0F;
}

inline float e5m2_to_float(std::uint8_t bits) {
  return f16_to_float(static_cast<std::uint16_t>(bits << 8));
}

inline float e8m0_to_float(std::uint8_t bits) {
  if (bits == 0xFF) return std::numeric_limits<float>::quiet_NaN();
  return bits == 0 ? 0x1p-127F : std::bit_cast<float>(std::uint32_t{bits} << 23);
}

template <int kMantissaBits, int kBias, std::uint32_t kLargestFields>
std::uint8_t saturate_to_fp8(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7FFFFFFFU;
  if (magnitude > 0x7F800000U) return 0x7F;
  const auto fields = round_magnitude<kMantissaBits, kBias>(std::bit_cast<float>(magnitude));
  return static_cast<std::uint8_t>(((bits >> 24) & 0x80U) | std::min(fields, kLargestFields));
}

// Saturates at 448.
inline std::uint8_t float_to_e4m3(float value) { return saturate_to_fp8<3, 7, 0x7E>(value); }

// Saturates at 57344.
inline std::uint8_t float_to_e5m2(float value) { return saturate_to_fp8<2, 15, 0x7B>(value); }

}  // namespace graft
