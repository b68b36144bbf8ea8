#include "backend/cuda/packing.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace graft::cuda {
namespace {

// float_to_f16 for a value that cannot overflow. It has no branch, so that loops over it vectorize.
std::uint16_t finite_to_f16(float value) {
  const auto bits = std::bit_cast<std::int32_t>(value);
  const std::int32_t magnitude = bits & 0x7FFFFFFF;
  const std::int32_t normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  // One ulp of 0.5F is 2^-24, the spacing of FP16 subnormals, so adding 0.5F rounds to that grid.
  const std::int32_t subnormal = std::bit_cast<std::int32_t>(std::abs(value) + 0.5F) - (126 << 23);
  const std::int32_t is_normal = -static_cast<std::int32_t>(magnitude >= 113 << 23);
  return static_cast<std::uint16_t>((bits >> 16 & 0x8000) | (normal & is_normal) |
                                    (subnormal & ~is_normal));
}

WeightView plain_shape(const CanonicalWeight& weight, Encoding encoding) {
  return {.rows = weight.rows,
          .cols = weight.cols,
          .packed_cols = round_up(weight.cols, kOctet),
          .encoding = encoding};
}

std::size_t plain_data_bytes(const WeightView& shape) {
  return product(shape.rows, shape.packed_cols, bits_of(shape.encoding)) / 8;
}

// Scatters one dense row into the plain layout, an octet at a time.
void place_row(const WeightView& shape, int row, const void* values, std::byte* data) {
  const std::size_t octet_bytes = bits_of(shape.encoding);
  const std::size_t row_bytes = product(shape.cols, bits_of(shape.encoding)) / 8;
  for (std::size_t at = 0; at < row_bytes; at += octet_bytes) {
    std::memcpy(data + at * shape.rows + row * octet_bytes,
                static_cast<const std::byte*>(values) + at, std::min(octet_bytes, row_bytes - at));
  }
}

PackedWeight pack_plain_dense(const CanonicalWeight& weight, const StoredTensor& tensor) {
  const Encoding half = tensor.dtype == DType::kF16 ? Encoding::kF16 : Encoding::kBf16;
  const WeightView shape = plain_shape(weight, tensor.dtype == DType::kF32 ? Encoding::kF32 : half);
  PackedWeight packed(shape, {.data_bytes = plain_data_bytes(shape)});
  for (int row = 0; row < weight.rows; ++row) {
    place_row(shape, row, &tensor.bytes[product(row, weight.cols, size_of(tensor.dtype))],
              packed.data());
    release_rows_up_to(weight, row);
  }
  return packed;
}

void place_codes(const CanonicalWeight& weight, std::byte* data) {
  constexpr int kRowsAtOnce = 16;  // one cache line of words if the source is column-major
  const Codes& codes = codes_of(weight);
  const int words_per_octet = codes.bits / 4;
  const int num_words = ceil_div(weight.cols, codes.codes_per_word());
  const int last_bits = (weight.cols - (num_words - 1) * codes.codes_per_word()) * codes.bits;
  for (int first = 0; first < weight.rows; first += kRowsAtOnce) {
    for (int index = 0; index < num_words; ++index) {
      const std::uint32_t mask = index + 1 < num_words ? ~0U : ~0U >> (32 - last_bits);
      for (int row = first; row < std::min(first + kRowsAtOnce, weight.rows); ++row) {
        const std::uint32_t word = codes.word(row, index) & mask;
        const std::size_t octet = product(index / words_per_octet, weight.rows) + row;
        std::memcpy(data + (octet * words_per_octet + index % words_per_octet) * 4, &word, 4);
      }
    }
  }
}

PackedWeight pack_plain_quantized(const CanonicalWeight& weight) {
  const GroupScales& scales = scales_of(weight);
  const auto* affine = std::get_if<AffineIntForm>(&weight.form);
  const auto* codebook = std::get_if<CodebookForm>(&weight.form);
  WeightView shape = plain_shape(weight, encoding_of(weight));
  std::vector<std::int32_t> groups(shape.packed_cols);
  for (int col = 0; col < shape.packed_cols; ++col) {
    groups[col] = scales.group_of(std::min(col, weight.cols - 1));
    if (groups[col] != groups[col - col % kOctet]) shape.splits_octets = true;
  }
  PackedWeight packed(shape, {.data_bytes = plain_data_bytes(shape),
                              .num_scales = scales.values.size(),
                              .num_zeros = affine != nullptr ? affine->zeros.size() : 0,
                              .table_bytes = codebook != nullptr ? sizeof codebook->table : 0,
                              .num_groups = groups.size()});
  place_codes(weight, packed.data());
  std::ranges::copy(groups, packed.groups());
  const float factor = codebook != nullptr ? codebook->tensor_scale : 1.0F;
  std::ranges::transform(scales.values, packed.scales(), [&](float s) { return s * factor; });
  if (affine != nullptr) std::ranges::copy(affine->zeros, packed.zeros());
  if (codebook != nullptr) std::memcpy(packed.table(), &codebook->table, sizeof codebook->table);
  return packed;
}

}  // namespace

PackedWeight::PackedWeight(const WeightView& shape, const Sizes& sizes) : shape_(shape) {
  std::size_t end = sizes.data_bytes;
  const auto append = [&](std::size_t size_bytes) -> std::size_t {
    if (size_bytes == 0) return 0;
    const std::size_t offset = round_up(end, 16);
    end = offset + size_bytes;
    return offset;
  };
  scales_ = append(sizes.num_scales * sizeof(float));
  zeros_ = append(sizes.num_zeros);
  table_ = append(sizes.table_bytes);
  groups_ = append(sizes.num_groups * sizeof(std::int32_t));
  order_ = append(sizes.num_order * sizeof(std::int32_t));
  bytes_.resize(end);
}

void PackedWeight::set_table_half(int code, float value) {
  const std::uint16_t half = float_to_f16(value);
  table()[code] = static_cast<std::byte>(half & 0xFF);
  table()[code + 16] = static_cast<std::byte>(half >> 8);
}

WeightView PackedWeight::view_at(const std::byte* address) const {
  const auto place = [&]<class T>(const T*& pointer, std::size_t offset) {
    if (offset != 0) pointer = reinterpret_cast<const T*>(address + offset);
  };
  WeightView view = shape_;
  view.data = address;
  place(view.scales, scales_);
  place(view.zeros, zeros_);
  place(view.table, table_);
  place(view.groups, groups_);
  place(view.order, order_);
  return view;
}

Digest PackedWeight::order_digest() const {
  return order_ == 0 ? Digest() : Digest().with_bytes(bytes().subspan(order_));
}

PackedWeight pack_plain(const CanonicalWeight& weight) {
  if (std::holds_alternative<BlockForm>(weight.form)) return pack_blocks(weight, false);
  const auto* dense = std::get_if<DenseForm>(&weight.form);
  return dense != nullptr ? pack_plain_dense(weight, dense->tensor) : pack_plain_quantized(weight);
}

PackedWeight pack_adapter(const CanonicalWeight& weight) {
  const WeightView shape = plain_shape(weight, Encoding::kScaledF16);
  PackedWeight packed(shape,
                      {.data_bytes = plain_data_bytes(shape), .num_scales = product(weight.rows)});
  RowRounder rounder(weight);
  std::vector<std::uint16_t> halves(weight.cols);
  for (int row = 0; row < weight.rows; ++row) {
    packed.scales()[row] = rounder.round(row, halves.data());
    place_row(shape, row, halves.data(), packed.data());
  }
  return packed;
}

Encoding encoding_of(const CanonicalWeight& weight) {
  if (std::holds_alternative<CodebookForm>(weight.form)) return Encoding::kCodebook;
  if (std::holds_alternative<Fp8Form>(weight.form)) return Encoding::kFp8;
  return codes_of(weight).bits == 4 ? Encoding::kInt4 : Encoding::kInt8;
}

const Codes& codes_of(const CanonicalWeight& weight) {
  if (const auto* form = std::get_if<CodebookForm>(&weight.form)) return form->codes;
  if (const auto* form = std::get_if<Fp8Form>(&weight.form)) return form->codes;
  return std::get<AffineIntForm>(weight.form).codes;
}

const GroupScales& scales_of(const CanonicalWeight& weight) {
  if (const auto* form = std::get_if<CodebookForm>(&weight.form)) return form->scales;
  if (const auto* form = std::get_if<Fp8Form>(&weight.form)) return form->scales;
  return std::get<AffineIntForm>(weight.form).scales;
}

float row_scale_for(double largest) {
  return largest == 0 ? 1.0F : std::ldexp(1.0F, std::clamp(std::ilogb(largest) - 14, -126, 126));
}

float RowRounder::round(int row, std::uint16_t* out) {
  dequantize_row(weight_, row, values_);
  release_rows_up_to(weight_, row);
  // Magnitudes order as their bits do, and a maximum of integers vectorizes.
  std::int32_t largest = 0;
  for (const float value : values_) {
    largest = std::max(largest, std::bit_cast<std::int32_t>(value) & 0x7FFFFFFF);
  }
  const float scale = row_scale_for(std::bit_cast<float>(largest));
  const float inverse = 1 / scale;
  std::ranges::transform(values_, out, [=](float value) { return finite_to_f16(value * inverse); });
  return scale;
}

}  // namespace graft::cuda
