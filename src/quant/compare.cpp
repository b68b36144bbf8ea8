#include "quant/compare.h"

#include <vector>

namespace graft {

bool are_nearly_equal(const CanonicalWeight& a, const CanonicalWeight& b) {
  constexpr int kSampleRows = 64;
  std::vector<float> of_a(a.cols);
  std::vector<float> of_b(a.cols);
  double difference = 0;
  double size = 0;
  for (int row = 0; row < a.rows; row += ceil_div(a.rows, kSampleRows)) {
    dequantize_row(a, row, of_a);
    dequantize_row(b, row, of_b);
    for (int col = 0; col < a.cols; ++col) {
      const double error = of_a[col] - of_b[col];
      difference += error * error;
      size += double{of_b[col]} * of_b[col];
    }
  }
  const double rounding = a.is_dense() && b.is_dense() ? 0.01 : 0.25;
  return difference <= rounding * rounding * size;
}

}  // namespace graft
