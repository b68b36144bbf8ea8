#pragma once

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <memory>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "support/random_weights.h"

// What any backend must do in Mamba-2's ops. The expected values are computed in double precision.

namespace graft::test {

inline std::unique_ptr<OwnedTensor> upload_rows(Backend& backend, int rows,
                                                std::span<const float> values) {
  auto tensor = backend.allocate_owned(rows, static_cast<int>(values.size()) / rows);
  backend.write(values, tensor->view());
  return tensor;
}

class ScanProblem {
 public:
  static constexpr int kRows = 13;

  ScanProblem(Backend& backend, const ScanShape& shape, Random& random)
      : backend_(backend),
        shape_(shape),
        xbc_(random_floats(product(kRows, shape.xbc_size()), random)),
        dt_(random_floats(product(kRows, shape.num_heads), random)),
        a_log_(random_floats(shape.num_heads, random)),
        dt_bias_(random_floats(shape.num_heads, random)),
        d_(random_floats(shape.num_heads, random)),
        store_(backend.make_state_store(shape.state_size(), 4)) {
    // Past both limits of the step.
    dt_[dt_.size() / 2] = 100;
    dt_[dt_.size() / 3] = -100;
  }

  void set_first_input(float value) { xbc_.front() = value; }

  // The last span's rows, of the heads from `first_head` on.
  std::vector<float> run(const std::vector<StateSpan>& spans, int first_head = 0) {
    const auto out =
        backend_.allocate_owned(kRows, (shape_.num_heads - first_head) * shape_.head_dim);
    backend_.selective_scan(
        {shape_, upload_rows(backend_, kRows, xbc_)->view(),
         upload_rows(backend_, kRows, dt_)->view(), backend_.make_vector(a_log_).get(),
         backend_.make_vector(dt_bias_).get(), backend_.make_vector(d_).get(), out->view(), spans,
         kMinStep, kMaxStep, first_head},
        *store_);
    const StateSpan& last = spans.back();
    return backend_.read(out->view().slice(last.first_row, last.first_row + last.num_tokens));
  }

  [[nodiscard]] std::vector<float> expected() const {
    std::vector<float> out;
    std::vector<double> state(shape_.state_size());
    for (int row = 0; row < kRows; ++row) {
      const float* x = &xbc_[product(row, shape_.xbc_size())];
      for (int channel = 0; channel < shape_.x_size(); ++channel) {
        const int head = channel / shape_.head_dim;
        const int group = head * shape_.num_groups / shape_.num_heads;
        const float* b = x + shape_.x_size() + group * shape_.state_dim;
        const double dt = double{dt_[row * shape_.num_heads + head]} + dt_bias_[head];
        const auto step = std::clamp<double>(std::log1p(std::exp(dt)), kMinStep, kMaxStep);
        const double decay = std::exp(-std::exp(double{a_log_[head]}) * step);
        double sum = double{d_[head]} * x[channel];
        for (int i = 0; i < shape_.state_dim; ++i) {
          double& entry = state[channel * shape_.state_dim + i];
          entry = entry * decay + step * b[i] * x[channel];
          sum += entry * b[shape_.b_size() + i];
        }
        out.push_back(static_cast<float>(sum));
      }
    }
    return out;
  }

 private:
  static constexpr float kMinStep = 0.2F;
  static constexpr float kMaxStep = 1.5F;

  Backend& backend_;
  ScanShape shape_;
  std::vector<float> xbc_, dt_, a_log_, dt_bias_, d_;
  std::unique_ptr<StateStore> store_;
};

inline void expect_scan_follows_its_definition(Backend& backend, Random& random) {
  // A published size, partial vectors and strips with several groups, and the widest state.
  for (const ScanShape& shape : {ScanShape{2, 64, 1, 128}, {6, 85, 3, 7}, {1, 3, 1, 256}}) {
    ScanProblem problem(backend, shape, random);
    // One rounding for each term of a sum that stays below 16.
    EXPECT_THAT(
        problem.run({{0, ScanProblem::kRows}}),
        ::testing::Pointwise(::testing::FloatNear(shape.state_dim * 0x1p-21F), problem.expected()));
  }
}

inline void expect_scan_ignores_how_it_is_cut(Backend& backend, Random& random) {
  constexpr int kRows = ScanProblem::kRows;
  constexpr ScanShape kShape{4, 85, 2, 9};
  Random twin = random;
  ScanProblem problem(backend, kShape, random);
  ScanProblem other_rank(backend, kShape, twin);
  const auto whole = problem.run({{0, kRows, {}, 0, {{3, 1}, {8, 2}, {kRows, 3}}}});
  const auto rows = [&](int begin, int end) {
    return std::vector(whole.begin() + begin * kShape.x_size(),
                       whole.begin() + end * kShape.x_size());
  };
  const auto after_last = problem.run({{0, 5, 0, 0}});
  EXPECT_EQ(problem.run({{0, 5, 3, 3}}), after_last);
  EXPECT_EQ(problem.run({{3, kRows - 3, 1, 0}}), rows(3, kRows));
  for (int row = 3; row < 7; ++row) EXPECT_EQ(problem.run({{row, 1, 1, 1}}), rows(row, row + 1));

  // Neither a neighbour's NaN nor one that the slot held shows.
  problem.set_first_input(NAN);
  EXPECT_EQ(problem.run({{0, 8, {}, 1}, {8, kRows - 8, 2, 0}}), rows(8, kRows));
  problem.set_first_input(0.5F);
  const auto clean = problem.run({{0, 2, {}, 0}});
  EXPECT_EQ(problem.run({{0, 2, {}, 1}}), clean);

  // A rank's heads may start inside a group.
  std::vector<float> later_heads;
  for (int i = 0; i < std::ssize(whole); ++i) {
    if (i % kShape.x_size() >= kShape.head_dim) later_heads.push_back(whole[i]);
  }
  EXPECT_EQ(other_rank.run({{0, kRows}}, 1), later_heads);
}

inline void expect_convolution_with_bias_and_activation(Backend& backend, int channels,
                                                        Random& random) {
  constexpr int kRows = 70;
  constexpr int kWidth = 4;
  constexpr int kFirstColumn = 5;
  const int cols = channels + 9;
  const auto x = random_floats(product(kRows, cols), random);
  const auto taps = random_floats(product(channels, kWidth), random);
  const auto bias = random_floats(channels, random);
  std::vector<float> expected;
  for (int row = 0; row < kRows; ++row) {
    for (int c = 0; c < channels; ++c) {
      double sum = bias[c];
      for (int age = 0; age < kWidth && age <= row; ++age) {
        sum += double{taps[(c + 1) * kWidth - 1 - age]} * x[(row - age) * cols + kFirstColumn + c];
      }
      expected.push_back(static_cast<float>(sum / (1 + std::exp(-sum))));
    }
  }

  const auto in = upload_rows(backend, kRows, x);
  const auto out = backend.allocate_owned(kRows, channels);
  const auto store = backend.make_state_store((kWidth - 1) * channels, 1);
  const auto run = [&](int begin, int end) {
    const StateSpan span{0, end - begin, begin == 0 ? std::nullopt : std::optional(0)};
    backend.convolve({in->view().slice(begin, end),
                      backend.make_vector(taps).get(),
                      out->view().slice(begin, end),
                      {&span, 1},
                      backend.make_vector(bias).get(),
                      Activation::kSilu,
                      kFirstColumn},
                     *store);
  };
  run(0, 2);
  run(2, kRows - 1);
  run(kRows - 1, kRows);
  // One rounding for each tap and for the activation, each of a value below 8.
  EXPECT_THAT(backend.read(out->view()),
              ::testing::Pointwise(::testing::FloatNear((kWidth + 1) * 0x1p-21F), expected));
}

}  // namespace graft::test
