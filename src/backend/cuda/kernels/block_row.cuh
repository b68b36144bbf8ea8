#pragma once

#include "backend/cuda/kernels/strip.cuh"

// Block-wide operations on one row of a matrix, including its rounding to FP16.

namespace graft::cuda {

inline constexpr int kMaxWarps = kMaxRowThreads / kWarpSize;

// A thread block's strips (see Strip) of one row. If the block has a single strip, the strip stays
// in registers between stages. Otherwise each thread reloads the values that it stored itself.
class BlockRow {
 public:
  GRAFT_DEVICE BlockRow(const float* values, int cols)
      : values_(values),
        cols_(cols),
        is_resident_(cols <= Strip::width() * static_cast<int>(gridDim.y)),
        strip_(static_cast<int>(blockIdx.y), cols) {
    if (is_resident_) strip_.load(values);
  }

  template <class Visit>
  GRAFT_DEVICE void for_each_strip(const Visit& visit) {
    int index = 0;
    do {
      if (!is_resident_) {
        strip_ = Strip(index, cols_);
        strip_.load(values_);
      }
      visit(strip_);
    } while (!is_resident_ && ++index * Strip::width() < cols_);
  }

  // Calls change(strip) for each strip and stores the result in `out`, which later stages read.
  template <class Change>
  GRAFT_DEVICE void rewrite(float* out, const Change& change) {
    for_each_strip([&](Strip& strip) {
      change(strip);
      strip.store(out);
    });
    values_ = out;
  }

  [[nodiscard]] GRAFT_DEVICE const float* values() const { return values_; }
  [[nodiscard]] GRAFT_DEVICE int cols() const { return cols_; }

 private:
  const float* values_;
  int cols_;
  bool is_resident_;
  Strip strip_;
};

// Returns the bits of the row's largest magnitude. Compared as integers, infinity and NaN exceed
// every finite value.
GRAFT_DEVICE unsigned largest_magnitude(BlockRow& row) {
  __shared__ unsigned maxima[kMaxWarps];
  unsigned largest = 0;
  row.for_each_strip([&](Strip& strip) {
    strip.for_each_quad([&](int /*col*/, const Strip::Quad& quad) {
#pragma unroll
      for (const float value : quad) largest = max(largest, __float_as_uint(value) & 0x7FFFFFFFU);
    });
  });
  return block_reduce(largest, maxima, [](unsigned a, unsigned b) { return max(a, b); });
}

// Rounds the row as HalfRows describes. `rounding` must point at this row's values and scale.
GRAFT_DEVICE void round_row(BlockRow& row, const RowStagesArgs::Rounding& rounding) {
  constexpr int kFractionBits = 23;
  constexpr int kBias = 127;
  constexpr int kTargetExponent = 13;
  const unsigned largest = largest_magnitude(row);
  const int exponent = static_cast<int>(largest >> kFractionBits);
  const bool is_finite = exponent <= 2 * kBias;
  const int scale_exponent = largest == 0 ? kBias : max(exponent - kTargetExponent, 1);
  const float inverse = __int_as_float((2 * kBias - scale_exponent) << kFractionBits);
  if (threadIdx.x == 0) {
    *rounding.scales = is_finite ? __int_as_float(scale_exponent << kFractionBits) : not_a_number();
  }

  std::uint16_t* out = rounding.values;
  const auto store = [&](int col, const Strip::Quad& quad) {
    const Half2 low = to_half2(quad[0] * inverse, quad[1] * inverse);
    const Half2 high = to_half2(quad[2] * inverse, quad[3] * inverse);
    *reinterpret_cast<uint2*>(out + col) = make_uint2(is_finite ? low : 0, is_finite ? high : 0);
  };
  const int first = 4 * static_cast<int>(threadIdx.x);
  const int step = 4 * static_cast<int>(blockDim.x);
  if (rounding.order == nullptr) {
    row.for_each_strip([&](Strip& strip) { strip.for_each_quad(store); });
    for (int col = (row.cols() + 3) / 4 * 4 + first; col < rounding.cols; col += step) {
      *reinterpret_cast<uint2*>(out + col) = make_uint2(0, 0);
    }
    return;
  }
  __syncthreads();  // other threads have stored the columns that this one needs
  for (int col = first; col < rounding.cols; col += step) {
    Strip::Quad quad;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int source = rounding.order[col + j];
      quad[j] = source < 0 ? 0 : row.values()[source];
    }
    store(col, quad);
  }
}

}  // namespace graft::cuda
