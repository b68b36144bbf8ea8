// Packs GGUF's block types as kernels/blocks.h describes.

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "backend/cuda/kernels/fragments.h"
#include "backend/cuda/packing.h"

namespace graft::cuda {
namespace {

BlockScales scales_for(const BlockScheme& scheme) {
  if (scheme.groups_per_block() == 1) {
    return scheme.has_minimums ? BlockScales::kScalesAndOffsets : BlockScales::kScales;
  }
  if (!scheme.has_minimums) return BlockScales::kSignedBytes;
  return scheme.group_cols == kStep ? BlockScales::kNibblePairs : BlockScales::kBytePairs;
}

BlockLayout layout_for(const BlockScheme& scheme, bool for_tensor_cores) {
  const BlockScales scales = scales_for(scheme);
  const int low_bits = static_cast<int>(std::bit_floor(static_cast<unsigned>(scheme.bits)));
  const int center = has_both_multipliers(scales) ? 1 << (scheme.bits - 1) : scheme.zero;
  return {.chunk_bytes = static_cast<std::uint16_t>(block_chunk_bytes(scheme.bits, scales)),
          .low_bits = static_cast<std::uint8_t>(low_bits),
          .high_bits = static_cast<std::uint8_t>(scheme.bits - low_bits),
          .center = static_cast<std::uint8_t>(center),
          .scales = scales,
          .has_table = scheme.table != nullptr,
          .has_bf16_factors = needs_bf16_factors(scheme.type) && !for_tensor_cores};
}

Encoding encoding_for(const BlockScheme& scheme) {
  if (scheme.type == BlockType::kQ40 || scheme.type == BlockType::kQ4K) return Encoding::kBlocks4;
  if (scheme.table != nullptr && scheme.groups_per_block() == 1) return Encoding::kCodebook;
  return scheme.type == BlockType::kQ80 ? Encoding::kBlocks8 : Encoding::kOtherBlocks;
}

WeightView block_shape(const CanonicalWeight& weight, const BlockScheme& scheme,
                       bool for_tensor_cores) {
  return {.rows = weight.rows,
          .cols = weight.cols,
          .packed_cols = round_up(weight.cols, kChunkCols),
          .encoding = encoding_for(scheme),
          .is_fragments = for_tensor_cores,
          .slot_shift = 1,  // for kCodebook's main loop
          .blocks = layout_for(scheme, for_tensor_cores)};
}

// Packs one row at a time. Padding rows and columns keep scales of zero.
class BlockPacker {
 public:
  BlockPacker(const CanonicalWeight& weight, bool for_tensor_cores)
      : weight_(weight),
        form_(std::get<BlockForm>(weight.form)),
        scheme_(form_.scheme()),
        shape_(block_shape(weight, scheme_, for_tensor_cores)),
        tile_bytes_(product(shape_.packed_cols / kChunkCols, shape_.blocks.chunk_bytes)),
        packed_(shape_,
                {.data_bytes = ceil_div(weight.rows, kStep) * tile_bytes_,
                 .num_scales = product(weight.rows),
                 .table_bytes = kHalfTableBytes,  // which the main loop loads for any type
                 .num_order = form_.column_order.empty() ? 0 : product(shape_.packed_cols)}),
        blocks_(weight.cols / scheme_.block_cols) {}

  PackedWeight pack() && {
    if (!form_.column_order.empty()) {
      std::fill_n(packed_.order(), shape_.packed_cols, -1);
      std::ranges::copy(form_.column_order, packed_.order());
    }
    for (int code = 0; scheme_.table != nullptr && code < 16; ++code) {
      packed_.set_table_half(code, scheme_.table[code]);
    }
    for (int row = 0; row < weight_.rows; ++row) {
      place_row(row);
      release_rows_up_to(weight_, row);
    }
    return std::move(packed_);
  }

 private:
  void place_row(int row) {
    for (std::size_t i = 0; i < blocks_.size(); ++i) {
      scheme_.unpack(form_.row(row) + i * scheme_.block_bytes, blocks_[i]);
    }
    const float row_scale = shape_.is_fragments ? row_scale_for(bound_of_row()) : 1.0F;
    packed_.scales()[row] = row_scale;

    const BlockLayout& layout = shape_.blocks;
    std::byte* tile = packed_.data() + row / kStep * tile_bytes_;
    const unsigned in_tile = row % kStep;
    std::array<PairPlace, kChunkOctets> low{};
    std::array<PairPlace, kChunkOctets> high{};
    for (unsigned octet = 0; octet < kChunkOctets; ++octet) {
      low[octet] = place_of_pair(layout.low_bits, layout.has_table, in_tile, octet);
      if (layout.high_bits > 0)
        high[octet] = place_of_pair(layout.high_bits, false, in_tile, octet);
    }
    unsigned next_octet = 0;
    for (const UnpackedBlock& block : blocks_) {
      const std::array factors = {to_stored(block.scale, row_scale),
                                  to_stored(-block.minimum, row_scale)};
      const std::uint8_t* codes = block.codes.data();
      for (int group = 0; group < scheme_.groups_per_block(); ++group) {
        for (int col = 0; col < scheme_.group_cols; col += kOctet, codes += kOctet, ++next_octet) {
          std::byte* chunk = tile + product(next_octet / kChunkOctets, layout.chunk_bytes);
          const unsigned octet = next_octet % kChunkOctets;
          place_octet(codes, 0, layout.low_bits, low[octet], chunk);
          if (layout.high_bits > 0) {
            place_octet(codes, layout.low_bits, layout.high_bits, high[octet], chunk);
          }
          if (col % kStep != 0) continue;
          place_scales(block, group, factors, place_of_scales(layout.scales, in_tile, octet),
                       chunk + product(scheme_.bits, kPlaneBytesPerBit));
        }
      }
    }
  }

  // No weight of the row is larger, and nor is any product that a decoder forms on the way.
  [[nodiscard]] double bound_of_row() const {
    const double levels = scheme_.table != nullptr ? 128 : 1 << scheme_.bits;
    const double multiplier = scheme_.groups_per_block() > 1 ? 128 : 1;
    double largest = 0;
    for (const UnpackedBlock& block : blocks_) {
      largest = std::max(largest, std::abs(block.scale) * levels + std::abs(block.minimum));
    }
    return largest * multiplier;
  }

  std::uint16_t to_stored(float factor, float row_scale) {
    if (shape_.blocks.has_bf16_factors) return float_to_bf16(factor);
    const std::uint16_t half = float_to_f16(factor / row_scale);
    if (f16_to_float(half) * row_scale != factor) packed_.mark_lossy();
    return half;
  }

  // Writes bits [first_bit, first_bit + bits) of eight codes.
  static void place_octet(const std::uint8_t* codes, unsigned first_bit, unsigned bits,
                          PairPlace place, std::byte* chunk) {
    auto* word = reinterpret_cast<std::uint32_t*>(chunk + product(first_bit, kPlaneBytesPerBit));
    const std::uint32_t mask = (1U << bits) - 1;
    word += place.word;
    for (int i = 0; i < kOctet; i += 2, word += place.lane_step) {
      const std::uint32_t first = codes[i] >> first_bit & mask;
      const std::uint32_t second = codes[i + 1] >> first_bit & mask;
      *word |= (first | second << place.code_step) << place.shift;
    }
  }

  void place_scales(const UnpackedBlock& block, int group,
                    const std::array<std::uint16_t, 2>& factors, ScalesPlace place,
                    std::byte* out) const {
    const BlockScales scales = shape_.blocks.scales;
    std::memcpy(out + place.factor, factors.data(), 2);
    if (has_offsets(scales)) std::memcpy(out + place.factor + 4, &factors[1], 2);
    const std::int8_t of_scale = block.group_scales[group];
    const std::uint8_t of_offset = block.group_minimums[group];
    out += place.multiplier;
    if (scales == BlockScales::kSignedBytes) {
      *out = static_cast<std::byte>(of_scale + kMultiplierBias);
    } else if (scales == BlockScales::kNibblePairs) {
      *out = static_cast<std::byte>(of_scale | of_offset << 4);
    } else if (scales == BlockScales::kBytePairs) {
      out[0] = static_cast<std::byte>(of_scale);
      out[2] = static_cast<std::byte>(of_offset);
    }
  }

  const CanonicalWeight& weight_;
  const BlockForm& form_;
  const BlockScheme& scheme_;
  WeightView shape_;
  std::size_t tile_bytes_;
  PackedWeight packed_;
  std::vector<UnpackedBlock> blocks_;  // of the current row
};

}  // namespace

PackedWeight pack_blocks(const CanonicalWeight& weight, bool for_tensor_cores) {
  return BlockPacker(weight, for_tensor_cores).pack();
}

}  // namespace graft::cuda
