#pragma once

#include "backend/cpu/block_layout.h"
#include "backend/cpu/kernels/tiles.h"

// Reads the records of block_layout.h, a vector of outputs at a time.

namespace graft::cpu::GRAFT_ISA {

inline constexpr int kRunQuads = kRunCols / 4;

// Calls work(Count<the weight's index in kBlockLayouts>).
template <class Work>
GRAFT_INLINE void with_block_layout(const PanelMatrix& weight, const Work& work) {
  with_count<kNumBlockLayouts>(weight.block_layout + 1,
                               [&](auto count) { work(Count<count.value - 1>{}); });
}

// The low kBits of each byte, from field `quad / kLines` of line `quad % kLines`.
template <int kBits, int kLines>
GRAFT_INLINE U32 read_plane(const std::byte* plane, unsigned quad) {
  const U32 line = load<U32>(plane + quad % kLines * kLineBytes);
  if constexpr (kBits == 8) return line;
  return (line >> (quad / kLines * kBits)) & (((1U << kBits) - 1) * 0x01010101);
}

template <QuadPlanes kPlanes>
GRAFT_INLINE U32 read_quad(const std::byte* planes, unsigned quad) {
  const U32 low = read_plane<kPlanes.low_bits, kPlanes.low_lines>(planes, quad);
  if constexpr (kPlanes.high_bits == 0) {
    return low;
  } else {
    constexpr int kLines = kPlanes.num_quads * kPlanes.high_bits / 8;
    constexpr unsigned kMask = (((1U << kPlanes.high_bits) - 1) << kPlanes.low_bits) * 0x01010101;
    const U32 line = load<U32>(planes + (kPlanes.low_lines + quad % kLines) * kLineBytes);
    // A rotation moves the field up or down to its place, and is one instruction on AVX-512.
    const unsigned shift = (quad / kLines * kPlanes.high_bits - kPlanes.low_bits) % 32;
    return low | (((line >> shift) | (line << ((32 - shift) % 32))) & kMask);
  }
}

// W = scale * level - minimum.
struct GroupScale {
  F32 scale;
  F32 minimum;
};

// One run of 64 columns of a panel. Vectors count within the panel.
template <BlockLayout kLayout>
class RunReader {
 public:
  GRAFT_INLINE RunReader(const PanelMatrix& weight, const std::byte* panel, unsigned run)
      : table_(weight.integer_table.codes),
        record_(panel + std::size_t{kLayout.record_bytes} * (run / kLayout.record_runs)),
        run_(run % kLayout.record_runs) {}

  // Four codes, or with a table their levels plus kLayout.zero.
  [[nodiscard]] GRAFT_INLINE U8 quad(int vector, unsigned index) const {
    const std::byte* planes = record_ + kLayout.codes_offset + run_ * kLayout.codes.size_bytes;
    const U8 codes = as<U8>(read_quad<kLayout.codes>(planes + vector * kVectorBytes, index));
    if constexpr (kLayout.has_table) return look_up_bytes(repeat_16_bytes(table_), codes);
    return codes;
  }

  [[nodiscard]] GRAFT_INLINE GroupScale scale(int vector, unsigned group) const {
    return {factor(vector, group, 0), kLayout.has_minimums ? factor(vector, group, 1) : F32{}};
  }

 private:
  // `kind` is 0 for the scale and 1 for the minimum.
  [[nodiscard]] GRAFT_INLINE F32 factor(int vector, unsigned group, unsigned kind) const {
    constexpr bool kHasMultipliers = kLayout.multiplier_bits > 0;
    const unsigned row = kHasMultipliers ? kind : kind * kLayout.record_blocks + group;
    const std::byte* stored = record_ + (row * kPanelRows + vector * kLanes) * 2;
    const F32 value = kLayout.has_bf16_factors ? load_bf16(stored) : load_f16(stored);
    if constexpr (kHasMultipliers) {
      const unsigned index = kind * kLayout.run_groups + group;
      const U32 multipliers = read_quad<kLayout.multipliers>(
          record_ + kLayout.multipliers_offset + vector * kVectorBytes,
          run_ * kLayout.run_multiplier_quads + index / 4);
      return value * to_float(byte_of(multipliers, index % 4) - kLayout.multiplier_zero);
    }
    return value;
  }

  const std::uint8_t* table_;
  const std::byte* record_;
  std::size_t run_;  // within the record
};

}  // namespace graft::cpu::GRAFT_ISA
