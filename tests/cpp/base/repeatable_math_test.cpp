#include "base/repeatable_math.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

namespace graft::test {
namespace {

// Calls check(x) for numbers from `low` to `high`, in even steps of their logarithm.
template <class Check>
void sweep_magnitudes(double low, double high, const Check& check) {
  constexpr int kSteps = 5000;
  for (int i = 0; i <= kSteps; ++i) {
    check(std::exp(std::lerp(std::log(low), std::log(high), 1.0 * i / kSteps)));
  }
}

TEST(RepeatableMath, ExponentialsAndLogarithmsMatchTheCLibrary) {
  const auto expect_close = [](double actual, double expected) {
    ASSERT_NEAR(actual, expected, std::abs(expected) * 2e-13);
  };
  sweep_magnitudes(1e-9, 700, [&](double x) {
    expect_close(repeatable::exp(x), std::exp(x));
    expect_close(repeatable::exp(-x), std::exp(-x));
    expect_close(repeatable::log1p(x), std::log1p(x));
  });
  sweep_magnitudes(1e-310, 1e300, [&](double x) {
    expect_close(repeatable::log(x), std::log(x));
    expect_close(repeatable::log1p(x), std::log1p(x));
  });
}

TEST(RepeatableMath, RopesFrequenciesAreCorrectlyRounded) {
  for (const float theta : {100.0F, 1e4F, 5e5F, 1e6F, 1e7F}) {
    for (int i = 0; i < 192; ++i) {
      const float exponent = static_cast<float>(i) / 192;
      ASSERT_EQ(repeatable::pow(theta, exponent),
                static_cast<float>(std::pow(double{theta}, double{exponent})));
    }
  }
}

TEST(RepeatableMath, SinesAndCosinesAreRightToHalfAnUlpAtAnyPosition) {
  sweep_magnitudes(1e-9, 2e9, [](double x) {
    for (const auto angle : {static_cast<float>(x), static_cast<float>(-x)}) {
      const auto [sin, cos] = repeatable::sin_cos(angle);
      ASSERT_NEAR(sin, std::sin(double{angle}), std::abs(sin) * 0x1p-24 + 1e-12) << angle;
      ASSERT_NEAR(cos, std::cos(double{angle}), std::abs(cos) * 0x1p-24 + 1e-12) << angle;
    }
  });
  EXPECT_NEAR(repeatable::sin_cos(1e10F).sin, std::sin(double{1e10F}), 1e-6);
}

TEST(RepeatableMath, EdgesAreThoseOfTheCLibrary) {
  constexpr float kEndless = std::numeric_limits<float>::infinity();
  EXPECT_EQ(repeatable::exp(0.0), 1);
  EXPECT_EQ(repeatable::exp(-kEndless), 0);
  EXPECT_EQ(repeatable::exp(100.0F), kEndless);
  EXPECT_EQ(repeatable::exp(kEndless), kEndless);
  EXPECT_EQ(repeatable::log(1.0), 0);
  EXPECT_EQ(repeatable::log(0.0), -kEndless);
  EXPECT_EQ(repeatable::log(kEndless), kEndless);
  EXPECT_EQ(repeatable::log1p(kEndless), kEndless);
  for (const float result : {repeatable::exp(NAN), repeatable::log(NAN), repeatable::log(-1.0F),
                             repeatable::log1p(NAN), repeatable::sin_cos(kEndless).cos}) {
    EXPECT_TRUE(std::isnan(result));
  }
}

}  // namespace
}  // namespace graft::test
