#include "quant/at_load.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "quant/bitsandbytes.h"
#include "quant/codes.h"

namespace graft {
namespace {

constexpr int kNf4BlockSize = 64;
constexpr std::array<float, 16> kNf4Table = {
    -1.0F,          -0.696192801F, -0.525073051F, -0.394917488F, -0.284441382F, -0.184773430F,
    -0.0910500363F, 0.0F,          0.0795802996F, 0.160930201F,  0.246112302F,  0.337915242F,
    0.440709829F,   0.562617004F,  0.722956836F,  1.0F};

// Finite magnitudes order as their bits do, and a maximum of integers vectorizes.
float largest_magnitude(std::span<const float> values) {
  std::int32_t largest = 0;
  for (const float value : values) {
    largest = std::max(largest, std::bit_cast<std::int32_t>(value) & 0x7FFFFFFF);
  }
  return std::bit_cast<float>(largest);
}

// Calls visit(index of the block across, first column, the row's values in it).
template <class Visit>
void for_each_block(std::span<const float> row, Block block, const Visit& visit) {
  const std::size_t width = block.cols;
  for (std::size_t first = 0; first < row.size(); first += width) {
    visit(first / width, first, row.subspan(first, std::min(width, row.size() - first)));
  }
}

// Quantizes block by block. `encode` maps a scaled value in [-limit, limit] to its 8-bit code.
template <class Encode>
std::pair<Codes, GroupScales> round_blocks(const CanonicalWeight& dense, Block block, float limit,
                                           const Encode& encode) {
  const Shape grid = block.grid(dense.rows, dense.cols);
  std::vector<float> scales(product(grid[0], grid[1]));
  CodeBuffer buffer(dense.rows, dense.cols, 8);
  std::vector<float> row(dense.cols);
  for (int first = 0, count = 0; first < dense.rows; first += count) {
    count = std::min(block.rows, dense.rows - first);
    float* band = &scales[product(first / block.rows, grid[1])];
    for (int n = first; n < first + count; ++n) {
      dequantize_row(dense, n, row);
      for_each_block(row, block, [&](std::size_t j, std::size_t, std::span<const float> values) {
        band[j] = std::max(band[j], largest_magnitude(values) / limit);
      });
    }
    for (int n = first; n < first + count; ++n) {
      if (count > 1) dequantize_row(dense, n, row);
      for_each_block(row, block, [&](std::size_t j, std::size_t k, std::span<const float> values) {
        const float scale = std::max(band[j], std::numeric_limits<float>::min());
        std::ranges::transform(values, buffer.row(n) + k,
                               [&encode, scale](float value) { return encode(value / scale); });
      });
    }
  }
  return {buffer.codes(), group_scales(scales, block, dense.rows, dense.cols)};
}

// Writes a block's codes, two to a byte, and returns its largest magnitude.
float round_nf4_block(const std::array<float, kNf4BlockSize>& values, std::byte* out) {
  const float absmax = largest_magnitude(values);
  const float inverse = 1 / std::max(absmax, 1e-38F);
  std::array<int, kNf4BlockSize> codes{};
  for (int i = 0; i < kNf4BlockSize; ++i) {
#pragma GCC unroll 15
    for (int j = 0; j < 15; ++j) {
      codes[i] += values[i] * inverse > (kNf4Table[j] + kNf4Table[j + 1]) / 2 ? 1 : 0;
    }
  }
  for (std::size_t i = 0; i < kNf4BlockSize / 2; ++i) {
    out[i] = static_cast<std::byte>(codes[2 * i] << 4 | codes[2 * i + 1]);
  }
  return absmax;
}

}  // namespace

AffineIntForm round_to_int8(const CanonicalWeight& dense, Block block) {
  auto [codes, scales] = round_blocks(dense, block, 127, [](float value) {
    // At 2^23 a float's ulp is 1, so the addition rounds and leaves the code in the low byte.
    constexpr float kMagic = 0x1p23F + kSignedOffset;
    return static_cast<std::uint8_t>(std::bit_cast<std::uint32_t>(value + kMagic));
  });
  std::vector<std::uint8_t> zeros(scales.values.size(), kSignedOffset);
  return {std::move(codes), std::move(scales), std::move(zeros)};
}

Fp8Form round_to_fp8(const CanonicalWeight& dense, Block block) {
  auto [codes, scales] =
      round_blocks(dense, block, 448, [](float value) { return float_to_e4m3(value); });
  return {std::move(codes), std::move(scales)};
}

CodebookForm round_to_nf4(const CanonicalWeight& dense) {
  const StoredTensor& tensor = std::get<DenseForm>(dense.form).tensor;
  const std::size_t count = tensor.num_elements();
  const std::size_t element_bytes = size_of(tensor.dtype);
  std::vector<float> absmax(ceil_div(count, kNf4BlockSize));
  std::vector<std::byte> codes(absmax.size() * kNf4BlockSize / 2);
  for (std::size_t first = 0; first < count; first += kNf4BlockSize) {
    std::array<float, kNf4BlockSize> values{};
    widen(tensor.dtype, &tensor.bytes[first * element_bytes],
          std::span(values.data(), std::min(values.size(), count - first)));
    absmax[first / kNf4BlockSize] = round_nf4_block(values, &codes[first / 2]);
  }
  return codebook_form({codes, std::move(absmax), kNf4BlockSize, kNf4Table}, dense.rows,
                       dense.cols);
}

}  // namespace graft
