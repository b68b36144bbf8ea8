#include "lora/dora.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "lora/matrices.h"

namespace graft {
namespace {

// Calls visit(n, row n of W + scale * B A) for each row.
template <class Visit>
void for_each_adapted_row(const ModuleChange& change, const ModuleTable& model,
                          const Visit& visit) {
  const CanonicalWeight weight =
      change.weight ? dense_weight(*change.weight) : model.read(*change.module).weight;
  const StoredTensor& a = change.lora_a.value();
  const StoredTensor& b = change.lora_b.value();
  // [rows, rank] times [rank, cols]
  const std::vector<float> left = (change.is_embedding() ? transposed(a) : b).to_floats();
  const std::vector<float> right = (change.is_embedding() ? transposed(b) : a).to_floats();
  const std::size_t rank = a.shape[0];
  std::vector<float> row(weight.cols);
  for (int n = 0; n < weight.rows; ++n) {
    dequantize_row(weight, n, row);
    for (std::size_t j = 0; j < rank; ++j) {
      const float factor = change.scale * left[n * rank + j];
      const float* line = &right[j * row.size()];
      for (std::size_t k = 0; k < row.size(); ++k) row[k] += factor * line[k];
    }
    visit(n, std::span(row));
  }
  model.release(*change.module);
}

double sum_of_squares(std::span<const float> values) {
  return std::transform_reduce(values.begin(), values.end(), 0.0, std::plus<>(),
                               [](double value) { return value * value; });
}

}  // namespace

std::vector<float> dora_gains(const ModuleChange& change, const ModuleTable& model) {
  std::vector<float> gains = change.magnitude.value().to_floats();
  std::vector<double> squares(gains.size());
  for_each_adapted_row(change, model, [&](int n, std::span<const float> row) {
    if (change.is_embedding()) {
      for (std::size_t k = 0; k < row.size(); ++k) squares[k] += double{row[k]} * row[k];
    } else {
      squares[n] = sum_of_squares(row);
    }
  });
  for (std::size_t i = 0; i < gains.size(); ++i) {
    gains[i] /= static_cast<float>(std::sqrt(squares[i]));
    if (std::isfinite(gains[i])) continue;
    change.magnitude->fail(
        "is divided by the norm of weights that are all zero, which gives PEFT a NaN. Check that "
        "the adapter was trained on this model.");
  }
  return gains;
}

std::vector<float> moved_magnitudes(const ModuleChange& change, const ModuleTable& model,
                                    std::span<const float> row_divisors,
                                    std::span<const float> column_factors) {
  std::vector<float> magnitudes = change.magnitude.value().to_floats();
  for_each_adapted_row(change, model, [&](int n, std::span<float> row) {
    const double served = std::sqrt(sum_of_squares(row));
    std::ranges::transform(row, column_factors, row.begin(), std::divides<>());
    const double original =
        std::sqrt(sum_of_squares(row)) * (row_divisors.empty() ? 1 : row_divisors[n]);
    if (original > 0) magnitudes[n] *= static_cast<float>(served / original);
  });
  return magnitudes;
}

}  // namespace graft
