#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/cuda/kernels/device.cuh"
#include "backend/cuda/kernels/rows.h"

namespace graft::cuda {

template <class T>
GRAFT_DEVICE T* row_of(T* matrix, int row, int stride) {
  return matrix + static_cast<std::int64_t>(row) * stride;
}

// A strip is width() consecutive columns of a row, which a thread block keeps in registers. This
// class is one thread's share. Quads (four columns) are dealt to threads round-robin, so a column's
// thread does not depend on the row's alignment. Columns past the row's end hold zeros.
class Strip {
 public:
  static constexpr int kNumQuads = kStripColsPerThread / 4;
  using Quad = float[4];

  static GRAFT_DEVICE int width() { return static_cast<int>(blockDim.x) * kStripColsPerThread; }

  // Strip number `index` of a row of `cols` columns.
  GRAFT_DEVICE Strip(int index, int cols)
      : first_(index * width() + 4 * static_cast<int>(threadIdx.x)), cols_(cols) {}

  // Issues all of its loads before it uses any.
  GRAFT_DEVICE void load(const float* row) {
    if (is_aligned(row)) {
      for_each_quad([&](int col, Quad& quad) {
        const float4 loaded = *reinterpret_cast<const float4*>(row + col);
        quad[0] = loaded.x;
        quad[1] = loaded.y;
        quad[2] = loaded.z;
        quad[3] = loaded.w;
      });
    } else {
      for_each([&](int col, float& value) { value = row[col]; });
    }
  }

  GRAFT_DEVICE void store(float* row) {
    if (is_aligned(row)) {
      for_each_quad([&](int col, const Quad& quad) {
        *reinterpret_cast<float4*>(row + col) = make_float4(quad[0], quad[1], quad[2], quad[3]);
      });
    } else {
      for_each([&](int col, float value) { row[col] = value; });
    }
  }

  // Calls visit(first column, quad) for each quad that starts within the row.
  template <class Visit>
  GRAFT_DEVICE void for_each_quad(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kNumQuads; ++i) {
      if (col_of(i) >= cols_) break;
      visit(col_of(i), quads_[i]);
    }
  }

  // Calls visit(column, value) for each column within the row, in order.
  template <class Visit>
  GRAFT_DEVICE void for_each(const Visit& visit) {
    for_each_quad([&](int col, Quad& quad) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (j == 0 || col + j < cols_) visit(col + j, quad[j]);
      }
    });
  }

  // value = change(value)
  template <class Change>
  GRAFT_DEVICE void update(const Change& change) {
    update(*this, [&](float value, float /*same*/) { return change(value); });
  }

  // value = change(value, the other strip's value in that column)
  template <class Change>
  GRAFT_DEVICE void update(const Strip& other, const Change& change) {
#pragma unroll
    for (int i = 0; i < kNumQuads; ++i) {
      if (col_of(i) >= cols_) break;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float changed = change(quads_[i][j], other.quads_[i][j]);
        quads_[i][j] = j == 0 || col_of(i) + j < cols_ ? changed : 0;
      }
    }
  }

  // The same columns of another row.
  [[nodiscard]] GRAFT_DEVICE Strip beside(const float* row) const {
    Strip other(0, cols_);
    other.first_ = first_;
    other.load(row);
    return other;
  }

 private:
  [[nodiscard]] GRAFT_DEVICE int col_of(int quad) const {
    return first_ + quad * 4 * static_cast<int>(blockDim.x);
  }
  [[nodiscard]] GRAFT_DEVICE bool is_aligned(const float* row) const {
    return reinterpret_cast<std::uintptr_t>(row) % sizeof(float4) == 0 && cols_ % 4 == 0;
  }

  int first_;
  int cols_;
  Quad quads_[kNumQuads] = {};
};

// Unlike fminf and fmaxf, this propagates a NaN.
GRAFT_DEVICE float clamped(float value, float low, float high) {
  value = value < low ? low : value;
  return high < value ? high : value;
}

}  // namespace graft::cuda
