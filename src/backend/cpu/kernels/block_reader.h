#pragma once

#include "backend/cpu/block_layout.h"
#include "backend/cpu/kernels/tiles.h"

// Reads the records of block_layout.h, one vector of outputs at a time.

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

// One vector's part of a run of 64 columns.
template <BlockLayout kLayout>
class RunReader {
 public:
  // `vector` counts within the panel, and `run` along it.
  GRAFT_INLINE RunReader(const PanelMatrix& weight, const std::byte* panel, int vector, int run)
      : table_(weight.integer_table.codes), run_(static_cast<unsigned>(run) % kLayout.record_runs) {
    const std::byte* record = panel + std::ptrdiff_t{kLayout.record_bytes} *
                                          (static_cast<unsigned>(run) / kLayout.record_runs);
    factors_ = record + vector * kLanes * 2;
    multipliers_ = record + kLayout.multipliers_offset + vector * kVectorBytes;
    codes_ =
        record + kLayout.codes_offset + run_ * kLayout.codes.size_bytes + vector * kVectorBytes;
  }

  // Four codes, or with a table their levels plus kLayout.zero.
  [[nodiscard]] GRAFT_INLINE U8 quad(unsigned index) const {
    const U8 codes = as<U8>(read_quad<kLayout.codes>(codes_, index));
    if constexpr (kLayout.has_table) return look_up_bytes(repeat_16_bytes(table_), codes);
    return codes;
  }

  [[nodiscard]] GRAFT_INLINE GroupScale scale(unsigned group) const {
    constexpr bool kHasMultipliers = kLayout.multiplier_bits > 0;
    const auto factor = [&](unsigned kind) GRAFT_LAMBDA {
      const unsigned index = kHasMultipliers ? kind : kind * kLayout.record_blocks + group;
      const std::byte* stored = factors_ + index * kPanelRows * 2;
      const F32 value = kLayout.has_bf16_factors ? load_bf16(stored) : load_f16(stored);
      if constexpr (kHasMultipliers) return value * multiplier(kind * kLayout.run_groups + group);
      return value;
    };
    return {factor(0), kLayout.has_minimums ? factor(1) : F32{}};
  }

 private:
  [[nodiscard]] GRAFT_INLINE F32 multiplier(unsigned index) const {
    const unsigned quad = run_ * kLayout.run_multiplier_quads + index / 4;
    return to_float(byte_of(read_quad<kLayout.multipliers>(multipliers_, quad), index % 4) -
                    kLayout.multiplier_zero);
  }

  const std::uint8_t* table_;
  unsigned run_;  // within the record
  const std::byte* factors_;
  const std::byte* multipliers_;
  const std::byte* codes_;
};

}  // namespace graft::cpu::GRAFT_ISA
