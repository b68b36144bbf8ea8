#include <algorithm>
#include <cstring>

#include "backend/cpu/packed_weight.h"

namespace graft::cpu {
namespace {

// Calls pack(panel, lane, the row's stored bytes) for each row.
template <class Pack>
void for_each_row(const CanonicalWeight& weight, const PackedWeight& packed, const Pack& pack) {
  const StoredTensor& tensor = std::get<DenseForm>(weight.form).tensor;
  const std::size_t row_bytes = product(weight.cols, size_of(tensor.dtype));
  for (int row = 0; row < weight.rows; ++row) {
    pack(packed.panel(row / kPanelRows), row % kPanelRows, &tensor.bytes[row * row_bytes]);
    release_rows_up_to(weight, row);
  }
}

// Spreads one row over a panel's lines, kBytes at a time.
template <std::size_t kBytes>
void scatter(const void* row, std::size_t row_bytes, std::byte* codes, int lane) {
  const auto* in = static_cast<const std::byte*>(row);
  std::byte* out = codes + lane * kBytes;
#pragma GCC unroll 8
  for (; row_bytes >= kBytes; row_bytes -= kBytes, in += kBytes, out += kPanelRows * kBytes) {
    std::memcpy(out, in, kBytes);
  }
  if (row_bytes > 0) std::memcpy(out, in, row_bytes);
}

DType dtype_of(const CanonicalWeight& weight) {
  return std::get<DenseForm>(weight.form).tensor.dtype;
}

void widen_row(const CanonicalWeight& weight, const KernelTable& kernels, const std::byte* row,
               float* out) {
  if (dtype_of(weight) == DType::kF16) return kernels.widen_f16(row, weight.cols, out);
  widen(dtype_of(weight), row, {out, product(weight.cols)});
}

}  // namespace

std::unique_ptr<PackedWeight> pack_dense(const CanonicalWeight& weight) {
  const DType dtype = dtype_of(weight);
  const Encoding half = dtype == DType::kF16 ? Encoding::kF16 : Encoding::kBf16;
  const int line_cols = dtype == DType::kF32 ? 1 : 2;
  const PanelMatrix layout{.encoding = dtype == DType::kF32 ? Encoding::kF32 : half,
                           .cols = round_up(weight.cols, line_cols)};
  auto packed = std::make_unique<PackedWeight>(weight.rows, weight.cols, layout, line_cols, false);
  const std::size_t row_bytes = product(weight.cols, size_of(dtype));
  for_each_row(weight, *packed, [&](std::byte* panel, int lane, const std::byte* row) {
    if (dtype == DType::kF16) return scatter<2>(row, row_bytes, panel, lane);
    scatter<4>(row, row_bytes, panel, lane);
  });
  return packed;
}

std::unique_ptr<PackedWeight> pack_dense_as_int16(const CanonicalWeight& weight,
                                                  const KernelTable& kernels) {
  const PanelMatrix layout{.encoding = Encoding::kInt16,
                           .cols = round_up(weight.cols, 2),
                           .group_size = kInt16SlabCols,
                           .scale_type = ScaleType::kF32};
  auto packed = std::make_unique<PackedWeight>(weight.rows, weight.cols, layout, 2, false);
  const std::size_t codes_offset = packed->matrix().codes_offset;
  std::vector<float> values(layout.cols);
  std::vector<Int16Slab> slabs(ceil_div(layout.cols, kInt16SlabCols));
  for_each_row(weight, *packed, [&](std::byte* panel, int lane, const std::byte* row) {
    widen_row(weight, kernels, row, values.data());
    kernels.round_to_int16(values.data(), layout.cols, slabs.data(), 1);
    for (int index = 0, col = 0; col < layout.cols; ++index, col += kInt16SlabCols) {
      scatter<4>(&slabs[index].scale, sizeof(float), panel + product(index, kLineBytes), lane);
      scatter<4>(slabs[index].codes, product(std::min(kInt16SlabCols, layout.cols - col), 2),
                 panel + codes_offset + product(col / 2, kLineBytes), lane);
    }
  });
  return packed;
}

std::unique_ptr<PackedWeight> pack_dense_as_int8(const CanonicalWeight& weight,
                                                 const KernelTable& kernels) {
  const PanelMatrix layout{.encoding = Encoding::kInt8,
                           .cols = round_up(weight.cols, kMinBlockSize),
                           .group_size = kMaxBlockSize,
                           .block_size = kMaxBlockSize,
                           .scale_type = ScaleType::kBf16,
                           .scale_factor = 1.0F,
                           .common_zero = 128};
  auto packed = std::make_unique<PackedWeight>(weight.rows, weight.cols, layout, 4, false);
  const std::size_t codes_offset = packed->matrix().codes_offset;
  const int num_groups = ceil_div(layout.cols, kMaxBlockSize);
  std::vector<std::uint16_t> scales(num_groups);
  std::vector<float> values(scales.size() * kMaxBlockSize);
  std::vector<std::uint8_t> codes(values.size());
  for_each_row(weight, *packed, [&](std::byte* panel, int lane, const std::byte* row) {
    widen_row(weight, kernels, row, values.data());
    kernels.round_weights(values.data(), num_groups, codes.data(), scales.data());
    scatter<2>(scales.data(), std::span(scales).size_bytes(), panel, lane);
    scatter<4>(codes.data(), layout.cols, panel + codes_offset, lane);
  });
  return packed;
}

}  // namespace graft::cpu
