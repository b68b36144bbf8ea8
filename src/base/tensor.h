#pragma once

#include <cassert>

#include "base/arithmetic.h"

namespace graft {

// A view of a contiguous, row-major float32 matrix in a backend's memory. Only that backend may
// read or write through `data`.
struct Tensor {
  float* data = nullptr;
  int rows = 0;
  int cols = 0;

  [[nodiscard]] float* row(int index) const { return data + product(index, cols); }

  [[nodiscard]] Tensor slice(int begin, int end) const {
    assert(0 <= begin && begin <= end && end <= rows);
    return {row(begin), end - begin, cols};
  }

  // The same values with each row cut into rows of `width`, such as one for each head.
  [[nodiscard]] Tensor split_rows(int width) const {
    assert(cols % width == 0);
    return {data, rows * (cols / width), width};
  }
};

}  // namespace graft
