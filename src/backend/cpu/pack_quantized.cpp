#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>

#include "backend/cpu/packed_weight.h"

namespace graft::cpu {
namespace {

// The packed column order. The kernels need each quantization group's columns to be contiguous and
// padded to whole blocks.
struct ColumnPlan {
  int group_size = 0;
  int cols = 0;                     // before padding
  std::vector<std::int32_t> order;  // as PackedWeight::column_order
  std::vector<int> source_groups;   // for each packed group
};

bool is_in_natural_order(const GroupScales& scales) {
  for (int col = 0; col < static_cast<int>(scales.group_of_column.size()); ++col) {
    if (scales.group_of_column[col] != col / scales.group_size) return false;
  }
  return true;
}

ColumnPlan plan_columns(const GroupScales& scales, int rows, int cols) {
  ColumnPlan plan;
  const bool is_one_group = scales.group_size >= cols;
  plan.group_size =
      is_one_group ? round_up(cols, kMaxBlockSize) : round_up(scales.group_size, kMinBlockSize);
  if (is_in_natural_order(scales) && (is_one_group || plan.group_size == scales.group_size)) {
    plan.cols = cols;
    plan.source_groups.resize(ceil_div(cols, plan.group_size));
    std::iota(plan.source_groups.begin(), plan.source_groups.end(), 0);
    return plan;
  }
  std::vector<std::vector<std::int32_t>> members(scales.values.size() / rows);
  for (int col = 0; col < cols; ++col) members[scales.group_of(col)].push_back(col);
  for (int group = 0; group < static_cast<int>(members.size()); ++group) {
    plan.order.insert(plan.order.end(), members[group].begin(), members[group].end());
    plan.order.resize(round_up(plan.order.size(), plan.group_size), -1);
    plan.source_groups.resize(plan.order.size() / plan.group_size, group);
  }
  plan.cols = static_cast<int>(plan.order.size());
  return plan;
}

// exact_bf16 and exact_f16 are correct only for values that the narrow type represents exactly.
// They are branch-free, so loops over them vectorize.
std::uint16_t exact_bf16(float value) {
  return static_cast<std::uint16_t>(std::bit_cast<std::uint32_t>(value) >> 16);
}

std::uint16_t exact_f16(float value) {
  const auto rebiased = std::bit_cast<std::uint32_t>(value * 0x1p-112F);
  return static_cast<std::uint16_t>(((rebiased >> 16) & 0x8000) | ((rebiased >> 13) & 0x7FFF));
}

// The narrowest type that holds every scale exactly.
ScaleType choose_scale_type(const std::vector<float>& scales) {
  const auto all_survive = [&](const auto& round_trip) {
    int changed = 0;
    for (const float scale : scales) changed |= round_trip(scale) == scale ? 0 : 1;
    return changed == 0;
  };
  if (all_survive([](float s) { return bf16_to_float(exact_bf16(s)); })) return ScaleType::kBf16;
  if (all_survive([](float s) { return f16_to_float(exact_f16(s)); })) return ScaleType::kF16;
  return ScaleType::kF32;
}

using Table = std::array<float, 16>;

constexpr int kMaxNarrowSteps = 12;
constexpr int kMaxWideSteps = 127;

// Quantizes a codebook to the uniform grid, of at most `max_steps` steps on each side of zero, that
// has the least squared error. Ties go to the coarser grid.
IntegerTable round_table(const Table& table, int max_steps) {
  float largest = 1e-30F;
  for (const float value : table) largest = std::max(largest, std::abs(value));
  int best_steps = 0;
  float best_error = 16.0F;
  for (int steps = 1; steps <= max_steps; ++steps) {
    float squares = 0.0F;
    for (const float value : table) {
      const float exact = value / largest * static_cast<float>(steps);
      squares += (exact - std::round(exact)) * (exact - std::round(exact));
    }
    const float error = std::sqrt(squares) / static_cast<float>(steps);
    if (error < best_error - 1e-6F) std::tie(best_steps, best_error) = std::pair(steps, error);
  }
  const bool is_narrow = best_steps <= kMaxNarrowSteps;
  IntegerTable integers{.zero = is_narrow ? static_cast<float>(best_steps) : 128.0F,
                        .step = largest / static_cast<float>(best_steps),
                        .is_narrow = is_narrow};
  for (std::size_t i = 0; i < table.size(); ++i) {
    integers.codes[i] =
        static_cast<std::uint8_t>(std::round(table[i] / integers.step) + integers.zero);
  }
  return integers;
}

// The residual table - integers. Entries within float32 rounding error of zero become zero.
Table remainder_of(Table table, const IntegerTable& integers) {
  for (std::size_t i = 0; i < table.size(); ++i) {
    table[i] -= (static_cast<float>(integers.codes[i]) - integers.zero) * integers.step;
    if (std::abs(table[i]) < integers.step * 1e-5F) table[i] = 0.0F;
  }
  return table;
}

// Expresses a codebook as integer tables. One narrow table is exact for E2M1. The sum of two is
// exact for bitsandbytes' FP4, whose smallest nonzero value is used by too many weights to be
// approximated. Any other codebook is quantized to one wide table.
std::vector<IntegerTable> split_table(const Table& table) {
  std::vector<IntegerTable> parts;
  for (Table rest = table; parts.size() < 2;) {
    rest = remainder_of(rest, parts.emplace_back(round_table(rest, kMaxNarrowSteps)));
    if (rest == Table{}) return parts;
  }
  return {round_table(table, kMaxWideSteps)};
}

using Line = std::array<std::uint32_t, kPanelRows>;

// One canonical word from each of a panel's rows. Padding rows repeat the last real row, which is
// harmless because their scale is zero.
Line words_at(const Codes& codes, int first_row, int num_rows, int word) {
  Line words;
  for (int lane = 0; lane < kPanelRows; ++lane) {
    words[lane] = codes.word(first_row + std::min(lane, num_rows - 1), word);
  }
  return words;
}

// The canonical words for one line of a panel. Padding columns repeat real ones, which is harmless
// because their input is zero.
Line read_line(const CanonicalWeight& weight, const Codes& codes, const ColumnPlan& plan,
               int first_row, int index) {
  const int num_rows = weight.rows - first_row;
  const int per_word = codes.codes_per_word();
  if (plan.order.empty()) {
    return words_at(codes, first_row, num_rows, std::min(index, (weight.cols - 1) / per_word));
  }
  Line line{};
  for (int i = 0; i < per_word; ++i) {
    const int col = std::max(0, plan.order[index * per_word + i]);
    const Line words = words_at(codes, first_row, num_rows, col / per_word);
    for (int lane = 0; lane < kPanelRows; ++lane) {
      const std::uint32_t code =
          (words[lane] >> (col % per_word * codes.bits)) & ((1U << codes.bits) - 1);
      line[lane] |= code << (i * codes.bits);
    }
  }
  return line;
}

// A fast read_line() for lines [begin, end) of a full panel whose columns are not reordered.
void copy_lines(const Codes& codes, int first_row, int begin, int end, Line* __restrict out) {
  const std::size_t row_stride = codes.row_stride_bytes;
  const std::size_t word_stride = codes.word_stride_bytes;
  const std::byte* in = codes.data + first_row * row_stride + begin * word_stride;
  for (int line = begin; line < end; ++line, in += word_stride, ++out) {
    if (row_stride == sizeof(std::uint32_t)) {
      __builtin_prefetch(in + product(4, kLineBytes));  // a later panel's
      std::memcpy(out, in, kLineBytes);
      continue;
    }
    for (int lane = 0; lane < kPanelRows; ++lane) {
      (*out)[lane] = load_unaligned<std::uint32_t>(in + lane * row_stride);
    }
  }
}

void write_lines(std::span<const std::byte> words, Encoding encoding, std::byte* __restrict out) {
  if (encoding == Encoding::kInt8) {
    std::ranges::copy(words, out);
  } else if (encoding == Encoding::kFp8) {
    for (std::size_t line = 0; line < words.size(); line += kLineBytes) {
      for (std::size_t lane = 0; lane < kPanelRows; ++lane) {
        for (std::size_t col = 0; col < 4; ++col) {
          out[line + col * kPanelRows + lane] = words[line + 4 * lane + col];
        }
      }
    }
  } else {
    for (std::size_t i = 0; i < words.size() / 4; ++i) {
      auto word = load_unaligned<std::uint32_t>(&words[4 * i]);
      // Nibbles 0 1 2 3 4 5 6 7 become 0 4 1 5 2 6 3 7.
      word = (word & 0xFF0000FF) | ((word & 0x0000FF00) << 8) | ((word >> 8) & 0x0000FF00);
      word = (word & 0xF00FF00F) | ((word & 0x00F000F0) << 4) | ((word >> 4) & 0x00F000F0);
      std::memcpy(out + 4 * i, &word, sizeof word);
    }
  }
}

void pack_codes(const CanonicalWeight& weight, const Codes& codes, const ColumnPlan& plan,
                const PackedWeight& packed) {
  // Copy in roughly square tiles, which is cache-friendly for both row- and column-major files.
  constexpr int kTilePanels = 32;
  constexpr int kTileLines = 16;
  const PanelMatrix& matrix = packed.matrix();
  const int num_lines = matrix.cols / codes.codes_per_word();
  const int num_plain_lines = plan.order.empty() ? weight.cols / codes.codes_per_word() : 0;
  std::array<Line, kTileLines> lines{};
  for (int band = 0; band < packed.num_panels(); band += kTilePanels) {
    for (int first = 0; first < num_lines; first += kTileLines) {
      const int end = std::min(first + kTileLines, num_lines);
      for (int panel = band; panel < std::min(band + kTilePanels, packed.num_panels()); ++panel) {
        const int row = panel * kPanelRows;
        if (end <= num_plain_lines && row + kPanelRows <= weight.rows) {
          copy_lines(codes, row, first, end, lines.data());
        } else {
          for (int line = first; line < end; ++line) {
            lines[line - first] = read_line(weight, codes, plan, row, line);
          }
        }
        write_lines(std::as_bytes(std::span(lines).first(end - first)), matrix.encoding,
                    packed.panel(panel) + matrix.codes_offset + product(first, kLineBytes));
      }
    }
  }
}

// Copies [groups, rows] values to `offset` in each panel, where they are [groups, 16].
template <class T, class Convert>
void pack_per_group(const std::vector<T>& values, const ColumnPlan& plan, std::size_t offset,
                    const PackedWeight& packed, const Convert& convert) {
  for (int panel = 0; panel < packed.num_panels(); ++panel) {
    auto* out = reinterpret_cast<decltype(convert(T{}))*>(packed.panel(panel) + offset);
    const int count = std::min(kPanelRows, packed.rows() - panel * kPanelRows);
    for (const int group : plan.source_groups) {
      const T* in = &values[product(group, packed.rows()) + product(panel, kPanelRows)];
      std::transform(in, in + count, out, convert);
      out += kPanelRows;
    }
  }
}

// The caller sets the form-specific fields of `layout`: encoding, tables, factor and common zero.
std::unique_ptr<PackedWeight> pack(const CanonicalWeight& weight, const Codes& codes,
                                   const GroupScales& scales,
                                   const std::vector<std::uint8_t>& zeros, PanelMatrix layout) {
  ColumnPlan plan = plan_columns(scales, weight.rows, weight.cols);
  const int max_block_size = layout.integer_table.is_narrow ? 32 : kMaxBlockSize;
  layout.group_size = plan.group_size;
  layout.block_size = std::gcd(plan.group_size, max_block_size);
  layout.cols = round_up(plan.cols, kMinBlockSize);
  layout.scale_type = choose_scale_type(scales.values);
  const bool has_zeros = std::ranges::adjacent_find(zeros, std::not_equal_to<>()) != zeros.end();
  auto packed = std::make_unique<PackedWeight>(weight.rows, weight.cols, layout,
                                               codes.codes_per_word(), has_zeros);

  if (layout.scale_type == ScaleType::kF32) {
    pack_per_group(scales.values, plan, 0, *packed, [](float s) { return s; });
  } else if (layout.scale_type == ScaleType::kF16) {
    pack_per_group(scales.values, plan, 0, *packed, [](float s) { return exact_f16(s); });
  } else {
    pack_per_group(scales.values, plan, 0, *packed, [](float s) { return exact_bf16(s); });
  }
  if (has_zeros) {
    pack_per_group(zeros, plan, packed->matrix().zeros_offset, *packed, [](auto z) { return z; });
  }
  pack_codes(weight, codes, plan, *packed);
  packed->column_order = std::move(plan.order);
  return packed;
}

}  // namespace

std::unique_ptr<PackedWeight> pack_quantized(const CanonicalWeight& weight) {
  if (const auto* form = std::get_if<AffineIntForm>(&weight.form)) {
    return pack(weight, form->codes, form->scales, form->zeros,
                {.encoding = form->codes.bits == 4 ? Encoding::kInt4 : Encoding::kInt8,
                 .scale_factor = 1.0F,
                 .common_zero = static_cast<float>(form->zeros.front())});
  }
  if (const auto* form = std::get_if<CodebookForm>(&weight.form)) {
    const std::vector<IntegerTable> parts = split_table(form->table);
    PanelMatrix layout{.encoding = Encoding::kCodebook,
                       .scale_factor = form->tensor_scale,
                       .integer_table = parts.front()};
    std::ranges::copy(form->table, layout.table);
    auto packed = pack(weight, form->codes, form->scales, {}, layout);
    if (parts.size() > 1)
      packed->second_pass.emplace(packed->matrix()).integer_table = parts.back();
    return packed;
  }
  const auto& form = std::get<Fp8Form>(weight.form);
  return pack(weight, form.codes, form.scales, {},
              {.encoding = Encoding::kFp8, .scale_factor = 1.0F});
}

}  // namespace graft::cpu
