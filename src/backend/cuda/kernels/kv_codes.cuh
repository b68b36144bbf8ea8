#pragma once

#include "backend/cuda/kernels/device.cuh"
#include "backend/cuda/kernels/kv_cache.h"

// The 8-bit encodings of a cache. They round as backend/host/kv_rounding.h does.

namespace graft::cuda {

// Rounds to nearest, ties to even. The FP8 encodings saturate.
GRAFT_DEVICE std::uint8_t encode_kv(CacheEncoding encoding, float value) {
  if (encoding == CacheEncoding::kInt8) return static_cast<std::uint8_t>(__float2int_rn(value));
  const bool is_e4m3 = encoding == CacheEncoding::kE4M3;
  const float magnitude = fminf(fabsf(value), is_e4m3 ? 448.0F : 57344.0F);
  const float binade =
      fmaxf(__uint_as_float(__float_as_uint(magnitude) & 0x7F800000), is_e4m3 ? 0x1p-6F : 0x1p-14F);
  // One ulp of `rounder` equals the encoding's spacing at this magnitude, so adding it rounds.
  const float rounder = binade * (is_e4m3 ? 0x1p20F : 0x1p21F);
  const float rounded = (magnitude + rounder) - rounder;
  const unsigned fields = is_e4m3 ? to_half(rounded * 0x1p-8F) >> 7 : to_half(rounded) >> 8;
  return static_cast<std::uint8_t>((__float_as_uint(value) >> 24 & 0x80) | fields);
}

// Decodes the four codes of a word, the lowest first. It avoids the slow conversion instructions.
GRAFT_DEVICE void decode_kv(CacheEncoding encoding, std::uint32_t codes, float scale,
                            float (&values)[4]) {
  if (encoding == CacheEncoding::kInt8) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float biased = __uint_as_float(__byte_perm(codes ^ 0x80808080, 0x4B000000, 0x7440 + i));
      values[i] = (biased - (0x1p23F + 128)) * scale;
    }
    return;
  }
  // Shift the sign, exponent and mantissa into a float32's fields, then multiply by a power of two
  // to correct for float32's larger exponent bias.
  const bool is_e4m3 = encoding == CacheEncoding::kE4M3;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int spread = static_cast<int>(codes << (24 - 8 * i)) >> (is_e4m3 ? 4 : 3);
    const float small = __uint_as_float(spread & (is_e4m3 ? 0x87F00000 : 0x8FE00000));
    values[i] = small * (is_e4m3 ? 0x1p120F : 0x1p112F) * scale;
  }
}

GRAFT_DEVICE float decode_kv(CacheEncoding encoding, std::uint8_t code, float scale) {
  float values[4];
  decode_kv(encoding, code, scale, values);
  return values[0];
}

}  // namespace graft::cuda
