#include "base/block_types.h"

#include <algorithm>
#include <cmath>

#include "base/small_floats.h"

namespace graft {
namespace {

using Byte = std::uint8_t;

constexpr std::array<std::int8_t, 16> kNonLinearLevels = {-127, -104, -83, -65, -49, -35, -22, -10,
                                                          1,    13,   25,  38,  53,  69,  89,  113};
// Twice E2M1's values, so MXFP4's scale is halved.
constexpr std::array<std::int8_t, 16> kDoubledE2M1 = {0, 1,  2,  3,  4,  6,  8,  12,
                                                      0, -1, -2, -3, -4, -6, -8, -12};

// Reads kCount fields of kBits bits. Each run of kRun bytes holds kRun consecutive fields in its
// lowest bits, the next kRun in the bits above, and so on. With a kShift, the fields are the high
// bits of codes whose low bits are already in `out`.
template <int kBits, int kRun, int kCount, int kShift = 0>
void read_fields(const Byte* __restrict in, Byte* __restrict out) {
  constexpr int kPerByte = 8 / kBits;
  for (int run = 0; run < kCount / (kRun * kPerByte); ++run, in += kRun) {
#pragma GCC unroll 8
    for (int part = 0; part < kPerByte; ++part, out += kRun) {
      for (int i = 0; i < kRun; ++i) {
        const int field = (in[i] >> (part * kBits)) & ((1 << kBits) - 1);
        out[i] = static_cast<Byte>(kShift == 0 ? field : out[i] | (field << kShift));
      }
    }
  }
}

void set_single_group(UnpackedBlock& out) {
  out.group_scales[0] = 1;
  out.group_minimums[0] = 1;
}

// Six-bit group scales that are stored plus 32.
void set_centered_scales(std::span<const Byte> stored, UnpackedBlock& out) {
  std::ranges::transform(stored, out.group_scales.begin(),
                         [](Byte scale) { return static_cast<std::int8_t>(scale - 32); });
}

template <int kOffset>
void unpack_4_bits(const Byte* block, UnpackedBlock& out) {
  set_single_group(out);
  read_fields<4, 16, 32>(block + kOffset, out.codes.data());
}

template <int kOffset>
void unpack_5_bits(const Byte* block, UnpackedBlock& out) {
  unpack_4_bits<kOffset + 4>(block, out);
  read_fields<1, 1, 32, 4>(block + kOffset, out.codes.data());
}

void unpack_q8_0(const Byte* block, UnpackedBlock& out) {
  set_single_group(out);
  std::transform(block + 2, block + 34, out.codes.begin(),
                 [](Byte code) { return static_cast<Byte>(code ^ 0x80); });
}

void unpack_q2_k(const Byte* block, UnpackedBlock& out) {
  for (int group = 0; group < 16; ++group) {
    out.group_scales[group] = static_cast<std::int8_t>(block[group] & 15);
    out.group_minimums[group] = block[group] >> 4;
  }
  read_fields<2, 32, 256>(block + 16, out.codes.data());
}

void unpack_q3_k(const Byte* block, UnpackedBlock& out) {
  read_fields<2, 32, 256>(block + 32, out.codes.data());
  read_fields<1, 32, 256, 2>(block, out.codes.data());
  std::array<Byte, 16> scales{};
  read_fields<4, 8, 16>(block + 96, scales.data());
  read_fields<2, 4, 16, 4>(block + 104, scales.data());
  set_centered_scales(scales, out);
}

// Twelve bytes hold eight scales and eight minimums of six bits. The first four of each have a byte
// to themselves, whose two spare bits are the high bits of the other four.
void unpack_scales_and_minimums(const Byte* in, UnpackedBlock& out) {
  for (int i = 0; i < 4; ++i) {
    out.group_scales[i] = static_cast<std::int8_t>(in[i] & 63);
    out.group_minimums[i] = in[4 + i] & 63;
    out.group_scales[4 + i] = static_cast<std::int8_t>((in[8 + i] & 15) | (in[i] >> 6 << 4));
    out.group_minimums[4 + i] = static_cast<Byte>((in[8 + i] >> 4) | (in[4 + i] >> 6 << 4));
  }
}

void unpack_q4_k(const Byte* block, UnpackedBlock& out) {
  unpack_scales_and_minimums(block + 4, out);
  read_fields<4, 32, 256>(block + 16, out.codes.data());
}

void unpack_q5_k(const Byte* block, UnpackedBlock& out) {
  unpack_scales_and_minimums(block + 4, out);
  read_fields<4, 32, 256>(block + 48, out.codes.data());
  read_fields<1, 32, 256, 4>(block + 16, out.codes.data());
}

void unpack_q6_k(const Byte* block, UnpackedBlock& out) {
  read_fields<4, 64, 256>(block, out.codes.data());
  read_fields<2, 32, 256, 4>(block + 128, out.codes.data());
  std::memcpy(out.group_scales.data(), block + 192, 16);
}

void unpack_iq4_xs(const Byte* block, UnpackedBlock& out) {
  std::array<Byte, 8> scales{};
  read_fields<4, 1, 8>(block + 4, scales.data());
  read_fields<2, 1, 8, 4>(block + 2, scales.data());
  set_centered_scales(scales, out);
  read_fields<4, 16, 256>(block + 8, out.codes.data());
}

constexpr auto kBlockSchemes = std::to_array<BlockScheme>({
    // type, name, block columns and bytes, group columns, bits, zero, minimums, table, scale offset
    {BlockType::kQ40, "Q4_0", 32, 18, 32, 4, 8, false, nullptr, 0, unpack_4_bits<2>},
    {BlockType::kQ41, "Q4_1", 32, 20, 32, 4, 0, true, nullptr, 0, unpack_4_bits<4>},
    {BlockType::kQ50, "Q5_0", 32, 22, 32, 5, 16, false, nullptr, 0, unpack_5_bits<2>},
    {BlockType::kQ51, "Q5_1", 32, 24, 32, 5, 0, true, nullptr, 0, unpack_5_bits<4>},
    {BlockType::kQ80, "Q8_0", 32, 34, 32, 8, 128, false, nullptr, 0, unpack_q8_0},
    {BlockType::kQ2K, "Q2_K", 256, 84, 16, 2, 0, true, nullptr, 80, unpack_q2_k},
    {BlockType::kQ3K, "Q3_K", 256, 110, 16, 3, 4, false, nullptr, 108, unpack_q3_k},
    {BlockType::kQ4K, "Q4_K", 256, 144, 32, 4, 0, true, nullptr, 0, unpack_q4_k},
    {BlockType::kQ5K, "Q5_K", 256, 176, 32, 5, 0, true, nullptr, 0, unpack_q5_k},
    {BlockType::kQ6K, "Q6_K", 256, 210, 16, 6, 32, false, nullptr, 208, unpack_q6_k},
    {BlockType::kIq4Nl, "IQ4_NL", 32, 18, 32, 4, 0, false, kNonLinearLevels.data(), 0,
     unpack_4_bits<2>},
    {BlockType::kIq4Xs, "IQ4_XS", 256, 136, 32, 4, 0, false, kNonLinearLevels.data(), 0,
     unpack_iq4_xs},
    {BlockType::kMxfp4, "MXFP4", 32, 17, 32, 4, 0, false, kDoubledE2M1.data(), 0, unpack_4_bits<1>},
    {BlockType::kInt4Bf16, "INT4", 32, 20, 32, 4, 8, true, nullptr, 0, unpack_4_bits<4>},
});

struct BlockFactors {
  float scale;
  float minimum;
};

BlockFactors read_factors(const BlockScheme& scheme, const std::byte* block) {
  if (scheme.type == BlockType::kMxfp4) {
    return {e8m0_to_float(std::to_integer<Byte>(*block)) / 2, 0};
  }
  const auto half_at = [&](int offset) {
    const auto bits = load_unaligned<std::uint16_t>(block + scheme.scale_offset + offset);
    return needs_bf16_factors(scheme.type) ? bf16_to_float(bits) : f16_to_float(bits);
  };
  if (!scheme.has_minimums) return {half_at(0), 0};
  // The K types subtract their minimum, and the others add theirs.
  return {half_at(0), scheme.groups_per_block() == 1 ? -half_at(2) : half_at(2)};
}

}  // namespace

void BlockScheme::unpack(const std::byte* block, UnpackedBlock& out) const {
  const BlockFactors factors = read_factors(*this, block);
  out.scale = factors.scale;
  out.minimum = factors.minimum;
  unpack_fields(reinterpret_cast<const Byte*>(block), out);
}

void BlockScheme::dequantize(const std::byte* blocks, std::span<float> out) const {
  UnpackedBlock block{};
  for (std::size_t first = 0; first < out.size(); first += block_cols, blocks += block_bytes) {
    unpack(blocks, block);
    for (int group = 0; group < groups_per_block(); ++group) {
      const float scale = block.scale * static_cast<float>(block.group_scales[group]);
      const float minimum = block.minimum * static_cast<float>(block.group_minimums[group]);
      for (int col = group * group_cols; col < (group + 1) * group_cols; ++col) {
        out[first + col] = scale * static_cast<float>(level(block.codes[col])) - minimum;
      }
    }
  }
}

bool BlockScheme::are_finite(std::span<const std::byte> blocks) const {
  // Only BF16 scales are large enough to overflow, and no level of their types exceeds this.
  constexpr float kLevel = 12;
  int num_bad = 0;
  for (std::size_t offset = 0; offset < blocks.size(); offset += block_bytes) {
    const BlockFactors factors = read_factors(*this, &blocks[offset]);
    num_bad |= std::isfinite(std::abs(factors.scale) * kLevel + std::abs(factors.minimum)) ? 0 : 1;
  }
  return num_bad == 0;
}

std::span<const BlockScheme> block_schemes() { return kBlockSchemes; }

const BlockScheme& scheme_of(BlockType type) {
  return *std::ranges::find(kBlockSchemes, type, &BlockScheme::type);
}

}  // namespace graft
