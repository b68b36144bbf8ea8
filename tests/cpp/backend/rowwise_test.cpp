#include <cmath>

#include "graft/errors.h"
#include "support/backends.h"
#include "support/files.h"

namespace graft::test {
namespace {

constexpr std::array kWidths = {1, 15, 64, 301};

void expect_close(const Matrix& actual, const Matrix& expected) {
  for (std::size_t i = 0; i < expected.values.size(); ++i) {
    ASSERT_NEAR(actual.values[i], expected.values[i], std::abs(expected.values[i]) * 1e-5 + 1e-20)
        << i;
  }
}

using RowwiseTest = KernelTest;

TEST_P(RowwiseTest, RmsNormMatchesTheReference) {
  for (const int width : kWidths) {
    Matrix x(3, width, random_);
    const auto weight = reference_->make_vector(random_floats(width, random_));
    Matrix expected(3, width);
    reference_->rms_norm(x.tensor(), *weight, 1e-2F, expected.tensor());
    tuned_->rms_norm(x.tensor(), *weight, 1e-2F, x.tensor());
    expect_close(x, expected);
  }
}

TEST_P(RowwiseTest, LayerNormOfASumMatchesTheReference) {
  for (const int width : kWidths) {
    Matrix x(3, width, random_);
    Matrix residual(3, width, random_);
    for (float& value : residual.values) value += 3.0F;
    const auto weight = reference_->make_vector(random_floats(width, random_));
    const auto other = reference_->make_vector(random_floats(width, random_));
    const std::array<NormSegment, 2> runs = {
        {{0, 1, weight.get(), other.get()}, {1, 3, other.get()}}};
    Matrix expected = x;
    reference_->layer_norm({expected.tensor(), residual.tensor(), expected.tensor(), runs, 1e-2F});
    tuned_->layer_norm({x.tensor(), residual.tensor(), x.tensor(), runs, 1e-2F});
    for (std::size_t i = 0; i < x.values.size(); ++i)
      ASSERT_NEAR(x.values[i], expected.values[i], 2e-6) << i;
  }
}

TEST_P(RowwiseTest, SiluMatchesTheReferenceFarFromZeroToo) {
  for (const int width : kWidths) {
    Matrix gate(3, width, random_);
    Matrix up(3, width, random_);
    for (int i = 0; i < width; ++i) gate.at(1, i) *= 20;
    for (int i = 0; i < width; ++i) gate.at(2, i) *= 1000;
    Matrix expected = gate;
    reference_->activate(expected.tensor(), Activation::kSilu, up.tensor());
    tuned_->activate(gate.tensor(), Activation::kSilu, up.tensor());
    expect_close(gate, expected);
  }
}

TEST_P(RowwiseTest, OtherActivationsMatchTheReferenceAndKeepANaN) {
  for (const Activation activation :
       {Activation::kGelu, Activation::kGeluTanh, Activation::kSigmoid, Activation::kTanh,
        Activation::kRelu, Activation::kIdentity}) {
    Matrix x(3, 301, random_);
    for (int i = 0; i < x.cols; ++i) x.at(1, i) *= 8;
    for (int i = 0; i < x.cols; ++i) x.at(2, i) *= 1000;
    x.at(0, 0) = NAN;
    Matrix expected = x;
    reference_->activate(expected.tensor(), activation, {});
    tuned_->activate(x.tensor(), activation, {});
    EXPECT_TRUE(std::isnan(x.at(0, 0)));
    for (std::size_t i = 1; i < x.values.size(); ++i) {
      ASSERT_NEAR(x.values[i], expected.values[i], 1e-6 * (1 + std::abs(expected.values[i])))
          << static_cast<int>(activation);
    }
  }
}

TEST_P(RowwiseTest, ExponentialsAndTheirSumMatchTheReference) {
  for (const int width : kWidths) {
    Matrix x(1, width, random_);
    if (width > 1) x.at(0, 1) = -INFINITY;
    const float best = GetParam()->max(x.values.data(), width);
    EXPECT_EQ(best, *std::ranges::max_element(x.values));
    Matrix actual(1, width);
    Matrix expected(1, width);
    const double sum =
        reference_logits_math().exp_sum(x.values.data(), width, best, 9, expected.values.data());
    EXPECT_NEAR(GetParam()->exp_sum(x.values.data(), width, best, 9, actual.values.data()), sum,
                sum * 1e-6);
    expect_close(actual, expected);
    x.at(0, width - 1) = NAN;
    EXPECT_TRUE(std::isnan(GetParam()->max(x.values.data(), width)));
  }
}

TEST_P(RowwiseTest, SixteenBitConversionsAgreeWithTheScalarOnes) {
  std::vector<std::uint16_t> halves;
  for (int bits = 0; bits <= 0xFFFF; ++bits) {
    if ((bits & 0x7FFF) <= 0x7C00) halves.push_back(static_cast<std::uint16_t>(bits));
  }
  const auto count = static_cast<int>(halves.size());
  std::vector<float> wide(count);
  std::vector<std::uint16_t> rounded(count);
  GetParam()->widen_f16(std::as_bytes(std::span(halves)).data(), count, wide.data());
  GetParam()->round_to_bf16(wide.data(), count, rounded.data());
  for (int i = 0; i < count; ++i) {
    ASSERT_EQ(wide[i], f16_to_float(halves[i]));
    ASSERT_EQ(rounded[i], float_to_bf16(wide[i]));
  }
}

TEST_P(RowwiseTest, RoundingToF16KeepsEveryHalfAndBreaksTiesToEven) {
  constexpr std::uint16_t kInfiniteHalf = 0x7C00;
  std::vector<float> values = {INFINITY, 1e30F};
  std::vector<std::uint16_t> expected = {kInfiniteHalf, kInfiniteHalf};
  for (std::uint16_t half = 0; half < kInfiniteHalf; ++half) {
    const auto next = static_cast<std::uint16_t>(half + 1);
    const float tie = (f16_to_float(half) + std::min(f16_to_float(next), 65536.0F)) / 2;
    values.insert(values.end(), {-f16_to_float(half), std::nextafter(tie, 0.0F), tie,
                                 std::nextafter(tie, INFINITY)});
    expected.insert(expected.end(), {static_cast<std::uint16_t>(half | 0x8000), half,
                                     half % 2 == 0 ? half : next, next});
  }
  values.push_back(NAN);
  std::vector<std::uint16_t> halves(values.size());
  GetParam()->round_to_f16(values.data(), static_cast<int>(values.size()), halves.data());
  EXPECT_TRUE(std::isnan(f16_to_float(halves.back())));
  halves.pop_back();
  EXPECT_TRUE(halves == expected);
}

GRAFT_ON_EVERY_INSTRUCTION_SET(RowwiseTest);

TEST(InstructionSets, TheEnvironmentForcesALowerSetUnlessOneIsNamed) {
  const char* best = cpu::supported_kernels().front()->name;
  setenv("GRAFT_ISA", "portable", 1);
  EXPECT_STREQ(cpu::choose_kernels("").name, "portable");
  EXPECT_STREQ(cpu::choose_kernels(best).name, best);
  setenv("GRAFT_ISA", "mmx", 1);
  EXPECT_THAT([] { cpu::choose_kernels(""); },
              throws_with<OptionError>("GRAFT_ISA", "mmx", "portable"));
  unsetenv("GRAFT_ISA");
  EXPECT_STREQ(cpu::choose_kernels("").name, best);
}

}  // namespace
}  // namespace graft::test
