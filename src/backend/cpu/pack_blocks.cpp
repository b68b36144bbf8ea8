#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "backend/cpu/block_layout.h"
#include "backend/cpu/packed_weight.h"

namespace graft::cpu {
namespace {

constexpr std::uint32_t kEveryByte = 0x01010101;

// Writes one output's lane of a plane, which holds kBits of each value from bit kFirstBit on.
template <int kQuads, int kBits, int kFirstBit>
void write_plane(const std::uint8_t* values, std::byte* lane) {
  constexpr std::size_t kLines = kQuads * kBits / 8;
  std::array<std::uint32_t, kLines> words{};
  for (int field = 0; field < 8 / kBits; ++field, values += 4 * kLines) {
    for (std::size_t line = 0; line < kLines; ++line) {
      const auto quad = load_unaligned<std::uint32_t>(values + 4 * line);
      words[line] |= ((quad >> kFirstBit) & (((1U << kBits) - 1) * kEveryByte)) << (field * kBits);
    }
  }
#pragma GCC unroll 16
  for (std::size_t line = 0; line < kLines; ++line) {
    std::memcpy(lane + line * kLineBytes, &words[line], 4);
  }
}

template <QuadPlanes kPlanes>
void write_planes(const std::uint8_t* values, std::byte* lane) {
  write_plane<kPlanes.num_quads, kPlanes.low_bits, 0>(values, lane);
  if constexpr (kPlanes.high_bits > 0) {
    write_plane<kPlanes.num_quads, kPlanes.high_bits, kPlanes.low_bits>(
        values, lane + product(kPlanes.low_lines, kLineBytes));
  }
}

template <BlockLayout kLayout>
void write_factors(const UnpackedBlock& block, int index, std::byte* record, int lane) {
  const auto write = [&](int factor, float value) {
    const std::uint16_t bits =
        kLayout.has_bf16_factors ? float_to_bf16(value) : float_to_f16(value);
    std::memcpy(record + product(factor * kPanelRows + lane, 2), &bits, 2);
  };
  write(index, block.scale);
  if constexpr (kLayout.has_minimums) write(kLayout.record_blocks + index, block.minimum);
}

template <BlockLayout kLayout>
void write_multipliers(const UnpackedBlock& block, std::byte* lane) {
  std::array<std::uint8_t, product(4, kLayout.multipliers.num_quads)> values{};
  for (int group = 0; group < kLayout.record_runs * kLayout.run_groups; ++group) {
    const int index =
        group / kLayout.run_groups * 4 * kLayout.run_multiplier_quads + group % kLayout.run_groups;
    values[index] = static_cast<std::uint8_t>(block.group_scales[group] + kLayout.multiplier_zero);
    if constexpr (kLayout.has_minimums) {
      values[index + kLayout.run_groups] = block.group_minimums[group];
    }
  }
  write_planes<kLayout.multipliers>(values.data(), lane);
}

// Padding keeps the panel's zeros, and so has a scale of zero.
template <BlockLayout kLayout>
void pack_block_row(const BlockForm& form, int row, int cols, std::byte* record) {
  constexpr int kRecordCols = kLayout.record_runs * kRunCols;
  constexpr int kBlockCols = kRecordCols / kLayout.record_blocks;
  const int lane = row % kPanelRows;
  const std::byte* stored = form.row(row);
  UnpackedBlock block{};
  std::array<std::uint8_t, kRecordCols> codes{};
  for (int col = 0; col < cols; record += kLayout.record_bytes) {
    for (int index = 0; index < kLayout.record_blocks && col < cols; ++index, col += kBlockCols) {
      form.scheme().unpack(stored, block);
      stored += form.scheme().block_bytes;
      write_factors<kLayout>(block, index, record, lane);
      std::copy_n(block.codes.begin(), kBlockCols, codes.begin() + index * kBlockCols);
    }
    std::byte* words = record + product(lane, 4);
    if constexpr (kLayout.multiplier_bits > 0) {
      write_multipliers<kLayout>(block, words + kLayout.multipliers_offset);
    }
    for (int run = 0; run < kLayout.record_runs; ++run) {
      write_planes<kLayout.codes>(&codes[product(run, kRunCols)],
                                  words + kLayout.codes_offset + run * kLayout.codes.size_bytes);
    }
  }
}

constexpr auto kBlockRowPackers = []<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
  return std::array{pack_block_row<kBlockLayouts[kIndex]>...};
}
(std::make_index_sequence<kNumBlockLayouts>());

}  // namespace

std::unique_ptr<PackedWeight> pack_blocks(const CanonicalWeight& weight) {
  const auto& form = std::get<BlockForm>(weight.form);
  const BlockScheme& scheme = form.scheme();
  const BlockLayout& layout = *std::ranges::find(kBlockLayouts, scheme.type, &BlockLayout::type);
  PanelMatrix matrix{.encoding = Encoding::kBlocks,
                     .cols = round_up(weight.cols, kRunCols),
                     .block_size = kRunCols,
                     .block_layout = static_cast<int>(&layout - kBlockLayouts)};
  matrix.panel_bytes = product(matrix.cols / kRunCols / layout.record_runs, layout.record_bytes);
  for (unsigned code = 0; layout.has_table && code < 16; ++code) {
    matrix.integer_table.codes[code] = static_cast<std::uint8_t>(scheme.level(code) + layout.zero);
  }
  auto packed = std::make_unique<PackedWeight>(weight.rows, weight.cols, matrix);
  for (int row = 0; row < weight.rows; ++row) {
    kBlockRowPackers[matrix.block_layout](form, row, weight.cols, packed->panel(row / kPanelRows));
    release_rows_up_to(weight, row);
  }
  packed->column_order = form.column_order;
  if (!form.column_order.empty()) packed->column_order.resize(matrix.cols, -1);
  return packed;
}

}  // namespace graft::cpu
