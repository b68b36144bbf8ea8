#include "inspect/gpu_limits.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <limits>
#include <vector>

#include "inspect/timing.h"

namespace graft {
namespace {

// A trial queues several ops, which hides the time to launch the first and to wait for the last.
constexpr int kOpsPerTrial = 16;
constexpr int kGpuTrials = 4;
constexpr int kSmallestSide = 32;

std::vector<float> assorted_values(std::size_t count) {
  std::vector<float> values(count);
  for (std::size_t i = 0; i < count; ++i) values[i] = static_cast<float>(i * 37 % 101) / 101 - 0.5F;
  return values;
}

Tensor filled_square(Backend& backend, int side) {
  const Tensor row = backend.allocate(1, side);
  const Tensor square = backend.allocate(side, side);
  backend.write(assorted_values(side), row);
  backend.gather_rows(row, std::vector<int>(side, 0), square);
  return square;
}

// The least time that `op`, which writes `out`, takes.
double best_op_seconds(Backend& backend, Tensor out, const std::function<void()>& op) {
  const auto trial = [&] {
    for (int i = 0; i < kOpsPerTrial; ++i) op();
    backend.read({out.data, 1, 1});
  };
  double best = std::numeric_limits<double>::infinity();
  for (int i = 0; i < kGpuTrials; ++i) best = std::min(best, seconds_of(trial));
  return best / kOpsPerTrial;
}

double sum_seconds(Backend& backend, int side) {
  const Tensor x = filled_square(backend, side);
  const Tensor addend = filled_square(backend, side);
  return best_op_seconds(backend, x, [&] { backend.add_to(x, addend); });
}

double product_seconds(Backend& backend, int side) {
  const auto weight = backend.make_weight(
      dense_weight(side, side, assorted_values(product(side, side))), WeightUse::kLayer);
  const Tensor x = filled_square(backend, side);
  const std::array ops{LinearOp{weight.get(), backend.allocate(side, side), {{0, side}}}};
  return best_op_seconds(backend, ops[0].out, [&] { backend.linear(x, ops); });
}

struct TimedSquare {
  double side = 0;
  double seconds = 0;
};

// Doubles the side of the matrices until it reaches `largest`, or a slow device needs too long.
TimedSquare time_largest(Backend& backend, int largest, double (*seconds_at)(Backend&, int side)) {
  constexpr double kLongestOpSeconds = 0.004;
  for (int side = kSmallestSide;; side *= 2) {
    const Arena::Scope scope(backend.arena());
    const double seconds = seconds_at(backend, side);
    if (2 * side > largest || seconds > kLongestOpSeconds) {
      return {static_cast<double>(side), seconds};
    }
  }
}

}  // namespace

void measure_gpu_limits(Backend& backend, std::size_t budget_bytes, MachineLimits& limits) {
  // Two 8,192 x 8,192 matrices far exceed any GPU's cache. The budget must also cover the smaller
  // sizes, which the arena keeps.
  const auto fitting = static_cast<int>(std::sqrt(static_cast<double>(budget_bytes) / 32));
  const TimedSquare sum = time_largest(backend, std::min(8192, fitting), sum_seconds);
  limits.read_bytes =
      3 * sizeof(float) * sum.side * sum.side / sum.seconds;  // two reads, one write
  const TimedSquare dense = time_largest(backend, std::min(4096, fitting), product_seconds);
  limits.gpu_multiply_adds = dense.side * dense.side * dense.side / dense.seconds;
}

}  // namespace graft
