#include "quant/at_load.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>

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

constexpr int kInt4GroupSize = 64;
// Padded with zeros, which round exactly and so change no fit.
using Int4Group = std::array<float, kInt4GroupSize>;

struct Int4Grid {
  float scale = 1;
  float zero = 0;

  // code - zero. Adding and subtracting 1.5 * 2^23 rounds to an integer.
  [[nodiscard]] float level_of(float value) const {
    constexpr float kMagic = 0x1.8p23F;
    return std::min(std::max((value / scale + kMagic) - kMagic, -zero), 15 - zero);
  }
};

// Refits the scale to the levels that `grid` gives. Returns the weighted sum of squares that
// this explains.
float refit(const Int4Group& values, Int4Grid& grid) {
  // Clipping a large weight harms a model more than its squared error says. The values are at most
  // 1, and this is about their root mean square.
  constexpr float kBaseImportance = 0.4F;
  constexpr int kLanes = 8;  // separate sums vectorize, and their order stays fixed
  std::array<float, kLanes> products{};
  std::array<float, kLanes> squares{};
  for (int first = 0; first < kInt4GroupSize; first += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const float level = grid.level_of(values[first + lane]);
      const float importance = kBaseImportance + std::abs(values[first + lane]);
      products[lane] += importance * level * values[first + lane];
      squares[lane] += importance * level * level;
    }
  }
  const float dot = std::accumulate(products.begin(), products.end(), 0.0F);
  grid.scale = dot / std::accumulate(squares.begin(), squares.end(), 0.0F);
  return dot * grid.scale;
}

// Writes a group's codes, one to a byte.
Int4Grid round_int4_group(Int4Group values, std::span<std::uint8_t> codes) {
  const float magnitude = largest_magnitude(values);
  Int4Grid best;
  if (magnitude > 0) {
    for (float& value : values) value /= magnitude;  // so that no sum overflows
    const float low = std::min(0.0F, std::ranges::min(values));
    const float step = (std::max(0.0F, std::ranges::max(values)) - low) / 15;
    float best_fit = 0;
    for (const float share : {1.0F, 0.96F, 0.92F, 0.88F}) {
      for (const float zero : {std::floor(-low / step), std::ceil(-low / step)}) {
        Int4Grid grid{share * step, std::min(zero, 15.0F)};
        if (const float fit = refit(values, grid); fit > best_fit) {
          best_fit = fit;
          best = grid;
        }
      }
    }
  }
  for (std::size_t i = 0; i < codes.size(); ++i) {
    codes[i] = static_cast<std::uint8_t>(best.level_of(values[i]) + best.zero);
  }
  return {std::min(best.scale * magnitude, std::numeric_limits<float>::max() / 16), best.zero};
}

}  // namespace

AffineIntForm round_to_int4(const CanonicalWeight& dense) {
  constexpr Block kGroup = Block::group(kInt4GroupSize);
  std::vector<float> scales;
  std::vector<std::uint8_t> zeros;
  CodeBuffer buffer(dense.rows, dense.cols, 4);
  std::vector<float> row(dense.cols);
  std::vector<std::uint8_t> codes(dense.cols);
  for (int n = 0; n < dense.rows; ++n) {
    dequantize_row(dense, n, row);
    for_each_block(row, kGroup, [&](std::size_t, std::size_t k, std::span<const float> values) {
      Int4Group group{};
      std::ranges::copy(values, group.begin());
      const Int4Grid grid = round_int4_group(group, std::span(codes).subspan(k, values.size()));
      scales.push_back(grid.scale);
      zeros.push_back(static_cast<std::uint8_t>(grid.zero));
    });
    buffer.set_row(n, codes);
  }
  return {buffer.codes(), group_scales(scales, kGroup, dense.rows, dense.cols),
          spread_over_rows(zeros, kGroup, dense.rows, dense.cols)};
}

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
