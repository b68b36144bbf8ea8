#include <cmath>

#include "support/backends.h"
#include "support/scan_cases.h"

namespace graft::test {
namespace {

// Value widths that cover whole strips, single SIMD vectors and a partial vector.
constexpr std::array kDeltaShapes = {DeltaShape{1, 1, 16, 64}, DeltaShape{2, 6, 7, 85}};
constexpr int kTokens = 23;
constexpr int kConvWidth = 4;

// One sequence through a convolution and then the delta rule, in four slots.
class Recurrence {
 public:
  Recurrence(const DeltaShape& shape, Random& random)
      : shape_(shape),
        x_(kTokens, shape.qkv_size(), random),
        a_(kTokens, shape.num_value_heads, random),
        b_(kTokens, shape.num_value_heads, random),
        taps_(random_floats(product(shape.qkv_size(), kConvWidth), random)),
        a_log_(random_floats(shape.num_value_heads, random)) {}

  void start(Backend& backend) {
    backend_ = &backend;
    conv_store_ = backend.make_state_store((kConvWidth - 1) * x_.cols, 4);
    delta_store_ = backend.make_state_store(shape_.state_size(), 4);
  }

  // Gives the output of the span's rows, and zeros for the others.
  Matrix run(StateSpan span) {
    Matrix qkv(kTokens, x_.cols);
    Matrix out(kTokens, shape_.value_size());
    const auto a_log = backend_->make_vector(a_log_);
    backend_->convolve({x_.tensor(), backend_->make_vector(taps_).get(), qkv.tensor(), {&span, 1}},
                       *conv_store_);
    backend_->delta_rule({shape_,
                          qkv.tensor(),
                          a_.tensor(),
                          b_.tensor(),
                          a_log.get(),
                          a_log.get(),
                          out.tensor(),
                          {&span, 1}},
                         *delta_store_);
    return out;
  }

  void poison(bool is_on) { x_.at(0, 0) = is_on ? NAN : 1; }

 private:
  DeltaShape shape_;
  Matrix x_, a_, b_;
  std::vector<float> taps_, a_log_;
  Backend* backend_ = nullptr;
  std::unique_ptr<StateStore> conv_store_, delta_store_;
};

bool same_rows(Matrix a, Matrix& b, int begin, int end) {
  return same_bits(a.tensor().slice(begin, end), b.tensor().slice(begin, end));
}

using RecurrentTest = KernelTest;

TEST_P(RecurrentTest, MatchesTheReference) {
  for (const DeltaShape& shape : kDeltaShapes) {
    Recurrence problem(shape, random_);
    problem.start(*reference_);
    const Matrix expected = problem.run({0, kTokens});
    problem.start(*tuned_);
    const Matrix actual = problem.run({0, kTokens});
    EXPECT_GT(std::ranges::max(expected.values), 0.05);
    for (std::size_t i = 0; i < expected.values.size(); ++i) {
      ASSERT_NEAR(actual.values[i], expected.values[i], 2e-6) << i;
    }
  }
}

TEST_P(RecurrentTest, GivesTheSameBitsTokenByTokenAndFromASnapshot) {
  for (const DeltaShape& shape : kDeltaShapes) {
    Recurrence problem(shape, random_);
    problem.start(*tuned_);
    Matrix whole = problem.run({0, kTokens, {}, 0, {{2, 1}, {11, 2}, {kTokens, 3}}});
    for (int again = 0; again < 2; ++again) {
      EXPECT_TRUE(same_rows(problem.run({2, kTokens - 2, 1, 0}), whole, 2, kTokens));
      EXPECT_TRUE(same_rows(problem.run({11, kTokens - 11, 2, 0}), whole, 11, kTokens));
    }
    Matrix after_last = problem.run({0, 5, 0, 0});
    EXPECT_TRUE(same_rows(problem.run({0, 5, 3, 3}), after_last, 0, 5));

    problem.start(*tuned_alone_);
    for (int token = 0; token < kTokens; ++token) {
      const auto from = token == 0 ? std::nullopt : std::optional(1);
      EXPECT_TRUE(same_rows(problem.run({token, 1, from, 1}), whole, token, token + 1)) << token;
    }
  }
}

TEST_P(RecurrentTest, WhatASlotHeldBeforeDoesNotShow) {
  Recurrence problem(kDeltaShapes[0], random_);
  problem.start(*tuned_);
  problem.poison(false);
  Matrix clean = problem.run({0, 2});
  problem.poison(true);
  EXPECT_TRUE(std::isnan(problem.run({0, 2}).at(0, 0)));
  problem.poison(false);
  EXPECT_TRUE(same_rows(problem.run({0, 2}), clean, 0, 2));
}

TEST_P(RecurrentTest, TheScanFollowsItsDefinition) {
  expect_scan_follows_its_definition(*reference_, random_);
  expect_scan_follows_its_definition(*tuned_, random_);
}

TEST_P(RecurrentTest, TheScanGivesTheSameBitsHoweverItIsCut) {
  expect_scan_ignores_how_it_is_cut(*reference_, random_);
  expect_scan_ignores_how_it_is_cut(*tuned_, random_);
}

TEST_P(RecurrentTest, AConvolutionTakesSomeColumnsABiasAndAnActivation) {
  expect_convolution_with_bias_and_activation(*reference_, 21, random_);
  expect_convolution_with_bias_and_activation(*tuned_, 1045, random_);
}

GRAFT_ON_EVERY_INSTRUCTION_SET(RecurrentTest);

}  // namespace
}  // namespace graft::test
