#pragma once

#include "backend/cuda/kernels/device.cuh"
#include "backend/cuda/kernels/fragments.h"

// Dequantizes GGUF blocks into float32, for kernels in which a thread reads one row.

namespace graft::cuda {

// ORs one plane's bits of an octet into `codes`, from bit `first_bit` on.
GRAFT_DEVICE void read_plane(const std::byte* plane, const PairPlace& place, unsigned bits,
                             unsigned first_bit, std::uint32_t (&codes)[kOctet]) {
  const std::uint32_t* words = reinterpret_cast<const std::uint32_t*>(plane) + place.word;
  const std::uint32_t mask = (1U << bits) - 1;
#pragma unroll
  for (int i = 0; i < kOctet; i += 2, words += place.lane_step) {
    const std::uint32_t pair = __ldg(words) >> place.shift;
    codes[i] |= (pair & mask) << first_bit;
    codes[i + 1] |= (pair >> place.code_step & mask) << first_bit;
  }
}

// weight = scale * level + offset
struct GroupFactors {
  float scale;
  float offset;
};

GRAFT_DEVICE GroupFactors read_factors(const BlockLayout& layout, const std::byte* scales,
                                       const ScalesPlace& place, float row_scale) {
  const auto* halves = reinterpret_cast<const std::uint16_t*>(scales + place.factor);
  const auto factor = [&](int index) {
    const std::uint16_t bits = __ldg(halves + index);
    return (layout.has_bf16_factors ? bf16_to_float(bits) : half_to_float(bits)) * row_scale;
  };
  // Adding -0 changes no value, not even the sign of a zero.
  const GroupFactors factors{factor(0), has_offsets(layout.scales) ? factor(2) : -0.0F};
  if (!has_multipliers(layout.scales)) return factors;
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(scales + place.multiplier);
  const int first = __ldg(bytes);
  if (layout.scales == BlockScales::kSignedBytes) {
    return {factors.scale * static_cast<float>(first - kMultiplierBias), factors.offset};
  }
  const bool has_nibbles = layout.scales == BlockScales::kNibblePairs;
  return {factors.scale * static_cast<float>(has_nibbles ? first & 15 : first),
          factors.offset * static_cast<float>(has_nibbles ? first >> 4 : __ldg(bytes + 2))};
}

// Eight consecutive stored columns of a row. Unless the packing was lossy, they have the bits that
// dequantize_row gives.
GRAFT_DEVICE void decode_blocks(const WeightView& weight, unsigned row, unsigned octet,
                                float (&out)[kOctet]) {
  const BlockLayout& layout = weight.blocks;
  const float row_scale = __ldg(weight.scales + row);
  const unsigned chunk = row / kStep * (weight.packed_cols / kChunkCols) + octet / kChunkOctets;
  const std::byte* data = weight.data + std::size_t{chunk} * layout.chunk_bytes;
  row %= kStep;
  octet %= kChunkOctets;

  std::uint32_t codes[kOctet] = {};
  const unsigned low = layout.low_bits;
  const unsigned high = layout.high_bits;
  read_plane(data, place_of_pair(low, layout.has_table, row, octet), low, 0, codes);
  data += low * kPlaneBytesPerBit;
  if (high > 0) read_plane(data, place_of_pair(high, false, row, octet), high, low, codes);
  if (layout.has_table) {
    const auto* table = static_cast<const std::uint8_t*>(weight.table);
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      out[i] = half_to_float(__ldg(table + codes[i]) | __ldg(table + 16 + codes[i]) << 8);
    }
  } else {
    const int zero = has_both_multipliers(layout.scales) ? 0 : layout.center;
#pragma unroll
    for (int i = 0; i < kOctet; ++i) out[i] = static_cast<float>(static_cast<int>(codes[i]) - zero);
  }
  const auto [scale, offset] = read_factors(layout, data + high * kPlaneBytesPerBit,
                                            place_of_scales(layout.scales, row, octet), row_scale);
#pragma unroll
  for (float& value : out) value = fmaf(scale, value, offset);
}

}  // namespace graft::cuda
