#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

#include "backend/cuda/kernels/fragments.h"
#include "backend/cuda/packing.h"

namespace graft::cuda {
namespace {

// A permutation and padding of a quantized weight's columns, such that every scale slot lies within
// one quantization group.
struct ColumnPlan {
  int packed_cols = 0;
  int slot_shift = 0;
  std::vector<std::int32_t> order;  // as round_rows() takes it; empty if no column moves
  std::vector<int> group_of_slot;
};

// Sorts the columns by group, and pads each group to a multiple of kStep columns.
ColumnPlan plan_columns(const GroupScales& scales, int cols) {
  std::vector<int> sizes;
  for (int col = 0; col < cols; ++col) {
    const std::size_t group = scales.group_of(col);
    if (group >= sizes.size()) sizes.resize(group + 1);
    ++sizes[group];
  }
  std::vector<int> next(sizes.size());
  int end = 0;
  int slot_cols = kChunkCols;
  for (std::size_t group = 0; group < sizes.size(); ++group) {
    next[group] = end;
    slot_cols = std::gcd(slot_cols, end);
    end += round_up(sizes[group], kStep);
  }
  ColumnPlan plan;
  plan.packed_cols = round_up(end, kChunkCols);
  plan.slot_shift = std::countr_zero(static_cast<unsigned>(slot_cols / kStep));
  plan.order.assign(plan.packed_cols, -1);
  // x is zero in padding columns, so slots of padding may use any group's scale.
  plan.group_of_slot.assign(plan.packed_cols / slot_cols, scales.group_of(0));
  bool has_moved = false;
  for (int col = 0; col < cols; ++col) {
    const int group = scales.group_of(col);
    const int place = next[group]++;
    plan.order[place] = col;
    plan.group_of_slot[place / slot_cols] = group;
    has_moved = has_moved || place != col;
  }
  if (!has_moved) plan.order.clear();
  return plan;
}

using FourWords = std::array<std::uint32_t, 4>;

// Byte j of word i becomes byte i of word j.
FourWords transpose_bytes(const FourWords& in) {
  constexpr std::uint32_t kEven = 0x00FF00FF;
  const std::uint32_t even01 = (in[0] & kEven) | (in[1] & kEven) << 8;
  const std::uint32_t odd01 = (in[0] >> 8 & kEven) | (in[1] & ~kEven);
  const std::uint32_t even23 = (in[2] & kEven) | (in[3] & kEven) << 8;
  const std::uint32_t odd23 = (in[2] >> 8 & kEven) | (in[3] & ~kEven);
  return {(even01 & 0xFFFF) | even23 << 16, (odd01 & 0xFFFF) | odd23 << 16,
          even01 >> 16 | (even23 & 0xFFFF0000), odd01 >> 16 | (odd23 & 0xFFFF0000)};
}

// Writes one mma step of rows g and g + 8 for the four lanes that hold them, 16 bytes apart.
template <Encoding kEncoding>
void place_step(const std::byte* upper, const std::byte* lower, std::byte* lanes) {
  constexpr std::size_t kPairBytes = bits_of(kEncoding) / 4;
  const std::array pairs = {upper, lower, upper + 4 * kPairBytes, lower + 4 * kPairBytes};
  if constexpr (kPairBytes == 1) {
    FourWords words;
    for (std::size_t i = 0; i < 4; ++i) words[i] = load_unaligned<std::uint32_t>(pairs[i]);
    if constexpr (kEncoding == Encoding::kInt4) {
      constexpr std::uint32_t kLow = 0x0F0F0F0F;
      const auto evens = [&](int i) { return (words[i] & kLow) | (words[i + 1] & kLow) << 4; };
      const auto odds = [&](int i) { return (words[i] >> 4 & kLow) | (words[i + 1] & ~kLow); };
      words = {evens(0), evens(2), odds(0), odds(2)};
    }
    words = transpose_bytes(words);
    for (std::size_t c = 0; c < 4; ++c) std::memcpy(lanes + 16 * c, &words[c], 4);
  } else {
    for (std::size_t c = 0; c < 4; ++c) {
      for (std::size_t i = 0; i < 4; ++i) {
        std::memcpy(lanes + 16 * c + i * kPairBytes, pairs[i] + c * kPairBytes, kPairBytes);
      }
    }
  }
}

// Writes the codes of a row tile's chunks. `rows` is [16, packed_cols].
template <Encoding kEncoding>
void place_row_tile(const void* rows, const WeightView& shape, std::byte* chunk) {
  constexpr int kStepBytes = kStep * bits_of(kEncoding) / 8;  // of one row
  constexpr int kLaneBytes = bits_of(kEncoding);              // of one step
  constexpr int kSteps = chunk_cols(kEncoding) / kStep;
  const std::size_t row_bytes = product(shape.packed_cols / kStep, kStepBytes);
  const int stride = chunk_bytes(kEncoding, shape.slot_shift);
  for (std::size_t first = 0; first < row_bytes; first += kSteps * kStepBytes, chunk += stride) {
    for (int g = 0; g < 8; ++g) {
      const std::byte* upper = static_cast<const std::byte*>(rows) + g * row_bytes + first;
      for (int step = 0; step < kSteps; ++step, upper += kStepBytes) {
        const int at = step * kLaneBytes;
        place_step<kEncoding>(upper, upper + 8 * row_bytes,
                              chunk + at / 16 * kLoadBytes + g * 64 + at % 16);
      }
    }
  }
}

std::size_t bytes_of_row_tile(const WeightView& shape) {
  return product(shape.packed_cols / chunk_cols(shape.encoding),
                 chunk_bytes(shape.encoding, shape.slot_shift));
}

WeightView fragment_shape(const CanonicalWeight& weight, Encoding encoding, int packed_cols,
                          int slot_shift) {
  return {.rows = weight.rows,
          .cols = weight.cols,
          .packed_cols = packed_cols,
          .encoding = encoding,
          .is_fragments = true,
          .slot_shift = static_cast<std::uint8_t>(slot_shift)};
}

PackedWeight::Sizes fragment_sizes(const WeightView& shape, std::size_t num_order) {
  return {.data_bytes = ceil_div(shape.rows, kStep) * bytes_of_row_tile(shape),
          .num_scales = product(shape.rows),
          .table_bytes = shape.encoding == Encoding::kCodebook ? product(kHalfTableBytes) : 0,
          .num_order = num_order};
}

PackedWeight pack_dense_fragments(const CanonicalWeight& weight) {
  constexpr Encoding kEncoding = Encoding::kScaledF16;
  const WeightView shape =
      fragment_shape(weight, kEncoding, round_up(weight.cols, chunk_cols(kEncoding)), 0);
  PackedWeight packed(shape, fragment_sizes(shape, 0));
  RowRounder rounder(weight);
  std::vector<std::uint16_t> halves(product(kStep, shape.packed_cols));
  for (int first = 0; first < weight.rows; first += kStep) {
    for (int row = first; row < std::min(first + kStep, weight.rows); ++row) {
      packed.scales()[row] = rounder.round(row, &halves[product(row - first, shape.packed_cols)]);
    }
    place_row_tile<kEncoding>(halves.data(), shape,
                              packed.data() + first / kStep * bytes_of_row_tile(shape));
  }
  return packed;
}

// Packs a quantized weight, one row tile at a time. Rows that pad the last tile hold any finite
// values, since their sums are dropped.
class FragmentPacker {
 public:
  FragmentPacker(const CanonicalWeight& weight, const ColumnPlan& plan)
      : weight_(weight),
        plan_(plan),
        shape_(fragment_shape(weight, encoding_of(weight), plan.packed_cols, plan.slot_shift)),
        packed_(shape_, fragment_sizes(shape_, plan.order.size())),
        row_words_(plan.packed_cols / codes_of(weight).codes_per_word()),
        words_(product(kStep, row_words_)),
        sorted_(plan.order.empty() ? 0 : words_.size()) {}

  PackedWeight pack() && {
    std::ranges::copy(plan_.order, packed_.order());
    if (const auto* codebook = std::get_if<CodebookForm>(&weight_.form)) place_table(*codebook);
    // Moved into the bits of an FP16, an E4M3 code is 2^8 too small.
    if (shape_.encoding == Encoding::kFp8) unit_ = 256;
    for (int first = 0; first < weight_.rows; first += kStep) {
      const int num_rows = std::min(kStep, weight_.rows - first);
      std::byte* tile = packed_.data() + first / kStep * bytes_of_row_tile(shape_);
      place_codes(read_codes(first, num_rows), tile);
      place_scales(first, num_rows, tile);
    }
    return std::move(packed_);
  }

 private:
  // Scales the table into (-2, 2).
  void place_table(const CodebookForm& form) {
    float largest = 0;
    for (const float value : form.table) largest = std::max(largest, std::abs(value));
    const int exponent = largest == 0 ? 0 : std::ilogb(largest);
    unit_ = std::ldexp(double{form.tensor_scale}, exponent);
    for (int code = 0; code < std::ssize(form.table); ++code) {
      packed_.set_table_half(code, std::ldexp(form.table[code], -exponent));
    }
  }

  // Returns [16, packed_cols] codes. Stray codes past the end of a row's last word are harmless: x
  // is zero there, and the FP8 decoder never produces NaN.
  const std::uint32_t* read_codes(int first, int num_rows) {
    const Codes& codes = codes_of(weight_);
    const int num_words = ceil_div(weight_.cols, codes.codes_per_word());
    // Reading 16 words (a cache line) per row at a time suits row- and column-major sources.
    for (int begin = 0; begin < num_words; begin += 16) {
      const int end = std::min(begin + 16, num_words);
      for (int row = 0; row < num_rows; ++row) {
        std::uint32_t* out = &words_[product(row, row_words_)];
        for (int index = begin; index < end; ++index) out[index] = codes.word(first + row, index);
      }
    }
    if (plan_.order.empty()) return words_.data();
    codes.bits == 4 ? sort_columns<4>() : sort_columns<8>();
    return sorted_.data();
  }

  // Moves a column of all 16 rows at once, which vectorizes.
  template <int kBits>
  void sort_columns() {
    constexpr unsigned kPerWord = 32 / kBits;
    using Column = std::array<std::uint32_t, kStep>;
    std::vector<Column> columns(row_words_);
    for (int index = 0; index < row_words_; ++index) {
      for (int row = 0; row < kStep; ++row) columns[index][row] = words_[row * row_words_ + index];
    }
    for (int index = 0; index < row_words_; ++index) {
      Column sorted{};
      for (unsigned i = 0; i < kPerWord; ++i) {
        const unsigned col = std::max(plan_.order[index * kPerWord + i], 0);
        const Column& from = columns[col / kPerWord];
        const unsigned shift = col % kPerWord * kBits;
        for (int row = 0; row < kStep; ++row) {
          sorted[row] |= (from[row] >> shift & ((1U << kBits) - 1)) << (i * kBits);
        }
      }
      for (int row = 0; row < kStep; ++row) sorted_[row * row_words_ + index] = sorted[row];
    }
  }

  void place_codes(const std::uint32_t* rows, std::byte* tile) const {
    if (shape_.encoding == Encoding::kInt4) {
      place_row_tile<Encoding::kInt4>(rows, shape_, tile);
    } else if (shape_.encoding == Encoding::kCodebook) {
      place_row_tile<Encoding::kCodebook>(rows, shape_, tile);
    } else if (shape_.encoding == Encoding::kFp8) {
      place_row_tile<Encoding::kFp8>(rows, shape_, tile);
    } else {
      place_row_tile<Encoding::kInt8>(rows, shape_, tile);
    }
  }

  void place_scales(int first, int num_rows, std::byte* tile);

  const CanonicalWeight& weight_;
  const ColumnPlan& plan_;
  WeightView shape_;
  PackedWeight packed_;
  int row_words_;
  std::vector<std::uint32_t> words_;
  std::vector<std::uint32_t> sorted_;
  double unit_ = 1;  // weight = decoded code * unit_ * group scale
};

void FragmentPacker::place_scales(int first, int num_rows, std::byte* tile) {
  const Encoding encoding = shape_.encoding;
  const std::vector<float>& scales = scales_of(weight_).values;
  const auto* affine = std::get_if<AffineIntForm>(&weight_.form);
  std::array<float, kStep> largest{};
  for (const int group : plan_.group_of_slot) {
    const float* values = &scales[product(group, weight_.rows) + first];
    for (int i = 0; i < num_rows; ++i) largest[i] = std::max(largest[i], std::abs(values[i]));
  }
  const double code_bound = affine != nullptr ? 256 : 2;
  std::array<double, kStep> factors{};
  for (int i = 0; i < num_rows; ++i) {
    const float row_scale = row_scale_for(largest[i] * std::abs(unit_) * code_bound);
    packed_.scales()[first + i] = row_scale;
    factors[i] = unit_ / row_scale;
  }
  const int slots_per_chunk = 1 << (kWholeChunkShift - shape_.slot_shift);
  const int lower_offset = encoding == Encoding::kInt4 ? kHighNibbleOffset : kLowCodeOffset;
  const int halves_per_g = slot_bytes(encoding) / 16;
  for (int slot = 0; slot < std::ssize(plan_.group_of_slot); ++slot) {
    const std::size_t index = product(plan_.group_of_slot[slot], weight_.rows) + first;
    std::array<std::uint16_t, 2 * kStep> halves{};
    for (int i = 0; i < num_rows; ++i) {
      const int at = i % 8 * halves_per_g + i / 8;
      halves[at] = float_to_f16(static_cast<float>(scales[index + i] * factors[i]));
      if (affine == nullptr) continue;
      const int zero = affine->zeros[index + i] + (i < 8 ? kLowCodeOffset : lower_offset);
      halves[at + 2] = float_to_f16(static_cast<float>(zero));
    }
    std::memcpy(tile + product(slot / slots_per_chunk, chunk_bytes(encoding, shape_.slot_shift)) +
                    chunk_code_bytes(encoding) + slot % slots_per_chunk * slot_bytes(encoding),
                halves.data(), slot_bytes(encoding));
  }
}

}  // namespace

std::optional<PackedWeight> pack_fragments(const CanonicalWeight& weight) {
  if (weight.is_dense()) return pack_dense_fragments(weight);
  if (std::holds_alternative<BlockForm>(weight.form)) return pack_blocks(weight, true);
  const ColumnPlan plan = plan_columns(scales_of(weight), weight.cols);
  if (plan.packed_cols > round_up(weight.cols + weight.cols / 4, kChunkCols)) return std::nullopt;
  return FragmentPacker(weight, plan).pack();
}

}  // namespace graft::cuda
