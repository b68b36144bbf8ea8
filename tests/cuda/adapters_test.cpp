#include "backend/cuda/kernels/matmul.h"
#include "linear_support.h"
#include "quant/canonical.h"

namespace graft::test {
namespace {

using cuda::Path;

class AdaptersTest : public CudaTest {
 protected:
  // Tokens 0 to 2 have no adapter. The others have adapters of different ranks and types, some
  // with a gain or a bias, in segments that cross the tiles of every kernel.
  static constexpr int kTokens = 50;
  std::vector<SegmentSpec> mixed_segments(const CanonicalWeight& base) {
    std::vector<SegmentSpec> segments = {
        {0, 3},
        random_adapter(3, 4, base, Form::kF16, 1, random_),
        random_adapter(4, 9, base, Form::kF32, 7, random_),
        {9, 10},
        random_adapter(10, 45, base, Form::kBf16, 16, random_),
        random_adapter(45, kTokens, base, Form::kF16, 41, random_)};
    segments[2].gain = random_floats(base.rows + 5, random_);
    segments[2].bias = random_floats(base.rows + 5, random_);
    segments[2].first_output = 5;
    segments[3].bias = random_floats(base.rows, random_);
    segments[5].gain = random_floats(base.rows, random_);
    return segments;
  }

  void expect_definition(const CanonicalWeight& base, const std::vector<SegmentSpec>& segments,
                         const std::vector<float>& x) {
    expect_layer(Layer(*gpu_, base, segments).run(x), GetParam(), base, segments, x);
  }
};

TEST_P(AdaptersTest, AdaptersGainsAndBiasesFollowTheirDefinition) {
  // The cases: no column order; a column order with unaligned and with aligned rows; and groups so
  // small that the weight takes the plain kernel.
  for (const auto& [cols, grouping] :
       {std::pair{91, Grouping{32}}, {91, {32, true}}, {168, {32, true}}, {91, {3}}}) {
    const auto base = random_weight(Form::kInt4, 133, cols, grouping, random_);
    expect_definition(base, mixed_segments(base), random_floats(product(kTokens, cols), random_));
  }
}

// Small integers, for which every sum and every rounding is exact.
TEST_P(AdaptersTest, LargeRanksAndWidthsLoseNoTerm) {
  const auto integers = [&](int rows, int cols) {
    std::vector<float> values = random_floats(product(rows, cols), random_);
    for (float& value : values) value = std::round(value);
    return values;
  };
  for (const auto& [cols, rank] : {std::pair{40, 512}, {4304, 33}, {14336, 3}}) {
    const auto base = dense_weight(5, cols, integers(5, cols));
    const std::vector<SegmentSpec> segments = {{0, 2,
                                                dense_weight(rank, cols, integers(rank, cols)),
                                                dense_weight(5, rank, integers(5, rank)), 0.5F}};
    const std::vector<float> x = integers(2, cols);
    EXPECT_TRUE(
        all_near(Layer(*gpu_, base, segments).run(x), Layer(*reference_, base, segments).run(x), 0))
        << cols;
  }
}

TEST_P(AdaptersTest, MagnitudesFarOutsideFp16KeepTheirPrecision) {
  constexpr int kCols = 24;
  const auto scaled = [&](int rows, int cols, float factor) {
    std::vector<float> values = random_floats(product(rows, cols), random_);
    for (float& value : values) value *= factor;
    return dense_weight(rows, cols, values);
  };
  const std::vector<SegmentSpec> segments = {
      {0, 1, scaled(4, kCols, 1e-12F), scaled(9, 4, 1e12F), 1.0F},
      {1, 2, scaled(4, kCols, 1e12F), scaled(9, 4, 1e-12F), 1.0F},
      {2, 3, scaled(4, kCols, 1.0F), scaled(9, 4, 0.0F), 1.0F},
      {3, 4, scaled(4, kCols, 0.0F), scaled(9, 4, 1.0F), 1.0F}};
  std::vector<float> x = random_floats(product(4, kCols), random_);
  for (float& value : x) value *= 1e7F;
  expect_definition(scaled(9, kCols, 1.0F), segments, x);
}

TEST_P(AdaptersTest, ARowHasTheSameBitsAloneAndAmongOtherAdaptersInEveryVariant) {
  const auto base = random_weight(Form::kInt4, 20, 300, {}, random_);
  const std::vector<float> x = random_floats(product(kTokens, base.cols), random_);
  const Layer layer(*gpu_, base, mixed_segments(base));
  const std::vector<float> together = layer.run(x);
  for (const int t : {0, 3, 8, 9, 10, 43, 49}) {
    EXPECT_TRUE(same_bits(layer.run(rows_in(x, base.cols, t, t + 1), t),
                          rows_in(together, base.rows, t, t + 1)))
        << t;
  }
  for (const cuda::Tuning& variant : matmul_variants()) {
    tuning() = variant;
    EXPECT_TRUE(same_bits(layer.run(x), together))
        << *variant.tile_tokens << ", " << *variant.split_k;
  }
  EXPECT_TRUE(same_bits(Layer(*gpu_, base, {{0, 3}}).run(rows_in(x, base.cols, 0, 3)),
                        rows_in(together, base.rows, 0, 3)));
}

TEST_P(AdaptersTest, AShareOfTheOutputsHasTheBitsOfTheWhole) {
  constexpr int kFirst = 16;
  constexpr int kCount = 21;
  const auto base = random_weight(Form::kInt4, kFirst + kCount, 1100, {}, random_);
  SegmentSpec segment = random_adapter(0, 1, base, Form::kBf16, 40, random_);
  segment.bias = random_floats(base.rows, random_);
  const std::vector<float> x = random_floats(base.cols, random_);
  const std::vector<float> whole = Layer(*gpu_, base, {segment}).run(x);
  segment.b = rows_of(*segment.b, kFirst, kCount);
  segment.first_output = kFirst;
  EXPECT_TRUE(same_bits(Layer(*gpu_, rows_of(base, kFirst, kCount), {segment}).run(x),
                        std::span(whole).subspan(kFirst)));
}

TEST_P(AdaptersTest, EachTokenMayHaveAnAdapterOfItsOwn) {
  constexpr int kAdapters = 70;
  const auto base = random_weight(Form::kFp8, 17, 40, {}, random_);
  std::vector<SegmentSpec> segments;
  segments.reserve(kAdapters);
  for (int t = 0; t < kAdapters; ++t) {
    segments.push_back(random_adapter(t, t + 1, base, Form::kF16, 1 + t % 37, random_));
  }
  expect_definition(base, segments, random_floats(product(kAdapters, base.cols), random_));
}

TEST_P(AdaptersTest, ANonFiniteInputSpoilsItsOwnRowAndNoOther) {
  const auto base = random_weight(Form::kInt4, 20, 96, {32}, random_);
  const Layer layer(*gpu_, base, mixed_segments(base));
  std::vector<float> x = random_floats(product(kTokens, base.cols), random_);
  const std::vector<float> clean = layer.run(x);
  const auto is_spoiled = [](int t) { return t % 5 == 1; };
  for (int t = 0; t < kTokens; ++t) {
    if (is_spoiled(t)) x[t * base.cols + t] = t % 2 == 0 ? INFINITY : NAN;
  }
  const std::vector<float> out = layer.run(x);
  for (int t = 0; t < kTokens; ++t) {
    const auto row = rows_in(out, base.rows, t, t + 1);
    if (is_spoiled(t)) {
      EXPECT_TRUE(std::ranges::none_of(row, [](float v) { return std::isfinite(v); })) << t;
    } else {
      EXPECT_TRUE(same_bits(row, rows_in(clean, base.rows, t, t + 1))) << t;
    }
  }
}

TEST_P(AdaptersTest, AnAdapterThatOverflowsSpoilsOnlyItsOwnRows) {
  constexpr int kCols = 16;
  const auto base = random_weight(Form::kBf16, 8, kCols, {}, random_);
  const std::vector<SegmentSpec> segments = {
      {0, 1, dense_weight(1, kCols, std::vector(kCols, 3e38F)),
       dense_weight(8, 1, std::vector(8, 1.0F)), 1.0F},
      {1, 2},
      random_adapter(2, 3, base, Form::kF16, 2, random_)};
  const std::vector<float> x(product(3, kCols), 1.0F);
  const std::vector<float> out = Layer(*gpu_, base, segments).run(x);
  EXPECT_FALSE(std::isfinite(out[0]));
  expect_layer(out, GetParam(), base, {segments[1], segments[2]}, x);
}

TEST_P(AdaptersTest, OpsOfAnyFormsAndRowsHaveTheBitsThatTheyHaveAlone) {
  constexpr int kCols = 300;
  const std::vector<CanonicalWeight> bases = {
      random_weight(Form::kInt4, 140, kCols, {}, random_),
      random_weight(Form::kBf16, 21, kCols, {}, random_),
      random_weight(Form::kInt8, 5, kCols, {64, true}, random_),
      random_weight(Form::kInt4, 9, kCols, {64, true}, random_),
      random_weight(Form::kCodebook, 7, kCols, {4}, random_)};
  const std::vector<TokenRange> ranges = {{2, 12}, {1, 5}, {7, 13}, {0, 13}, {3, 11}};
  const std::vector<float> x = random_floats(product(13, kCols), random_);
  std::vector<Layer> layers;
  std::vector<Operand> outs;
  std::vector<LinearOp> ops;
  for (std::size_t i = 0; i < bases.size(); ++i) {
    const auto [begin, end] = ranges[i];
    layers.emplace_back(*gpu_, bases[i], mixed_segments(bases[i]));
    outs.emplace_back(*gpu_, end - begin, bases[i].rows);
    ops.push_back(layers[i].op(begin, outs[i].tensor()));
    ops[i].first_row = begin;
  }
  gpu_->linear(Operand(*gpu_, 13, kCols, x).tensor(), ops);
  for (std::size_t i = 0; i < bases.size(); ++i) {
    const auto [begin, end] = ranges[i];
    const std::vector<float> together = outs[i].read();
    EXPECT_TRUE(same_bits(together, layers[i].run(rows_in(x, kCols, begin, end), begin))) << i;
  }
}

// On Hopper a thread block then takes several work items, of different forms.
TEST_P(AdaptersTest, OpsWithMoreTilesThanTheGpuRunsAtOnceKeepTheirBits) {
  constexpr int kRows = 8 * 35;
  constexpr int kCols = 384;
  const std::vector<float> values = random_floats(product(kRows, kCols), random_);
  const Operand x(*gpu_, kRows, kCols, values);
  std::vector<Layer> layers;
  std::vector<Operand> outs;
  std::vector<LinearOp> ops;
  for (const Form form : {Form::kInt4, Form::kF16, Form::kInt8, Form::kInt4}) {
    const auto base = random_weight(form, 20, kCols, {}, random_);
    layers.emplace_back(
        *gpu_, base,
        std::vector{SegmentSpec{0, 99}, random_adapter(99, kRows, base, Form::kF16, 4, random_)});
    ops.push_back(layers.back().op(0, outs.emplace_back(*gpu_, kRows, base.rows).tensor()));
  }
  tuning() = {.tile_tokens = 8, .split_k = true};
  gpu_->linear(x.tensor(), ops);
  tuning() = {};
  for (std::size_t i = 0; i < layers.size(); ++i) {
    EXPECT_TRUE(same_bits(outs[i].read(), layers[i].run(values))) << i;
  }
}

TEST_P(AdaptersTest, EachOfManyOpsMayHaveAColumnOrderOfItsOwn) {
  constexpr int kRows = 3;
  constexpr int kCols = 256;
  const std::vector<float> values = random_floats(product(kRows, kCols), random_);
  const Operand x(*gpu_, kRows, kCols, values);
  std::vector<CanonicalWeight> weights;
  std::vector<Layer> layers;
  std::vector<Operand> outs;
  std::vector<LinearOp> ops;
  for (int i = 0; i < cuda::kMaxHalfInputs + 2; ++i) {
    weights.push_back(random_weight(Form::kInt4, 16, kCols, {64, true}, random_));
    layers.emplace_back(*gpu_, weights.back(), std::vector<SegmentSpec>{{0, kRows}});
    ops.push_back(layers.back().op(0, outs.emplace_back(*gpu_, kRows, 16).tensor()));
  }
  gpu_->linear(x.tensor(), ops);
  for (std::size_t i = 0; i < layers.size(); ++i) {
    expect_layer(outs[i].read(), GetParam(), weights[i], {{0, kRows}}, values);
  }
}

TEST_P(AdaptersTest, AGatedProductHasTheBitsOfItsSteps) {
  constexpr int kRows = 30;
  const auto base = random_weight(Form::kInt4, kRows, 64, {}, random_);
  const Layer gate_proj(*gpu_, base, mixed_segments(base));
  const Layer up_proj(*gpu_, random_weight(Form::kInt4, kRows, 64, {}, random_), {{0, 6}});
  const std::vector<float> x = random_floats(product(6, 64), random_);
  const Operand expected(*gpu_, 6, kRows, gate_proj.run(x));
  gpu_->activate(expected.tensor(), Activation::kSilu,
                 Operand(*gpu_, 6, kRows, up_proj.run(x)).tensor());
  const Operand gate(*gpu_, 6, kRows);
  const Operand up(*gpu_, 6, kRows);
  gpu_->gated_linear(Operand(*gpu_, 6, 64, x).tensor(),
                     std::array{gate_proj.op(0, gate.tensor()), up_proj.op(0, up.tensor())},
                     gate.tensor(), up.tensor(), Activation::kSilu);
  EXPECT_TRUE(same_bits(gate.read(), expected.read()));
}

TEST_P(AdaptersTest, AnInputWithoutRowsIsAccepted) {
  const Layer layer(*gpu_, random_weight(Form::kInt4, 8, 32, {}, random_), {{0, 1}});
  EXPECT_TRUE(layer.run({}).empty());
}

TEST_P(AdaptersTest, AQuantizedLayerIsRefusedAsAnAdapter) {
  const auto weight =
      gpu_->make_weight(random_weight(Form::kInt4, 16, 16, {}, random_), WeightUse::kLayer);
  const Operand x(*gpu_, 1, 16);
  const LinearOp op{weight.get(), x.tensor(), {{0, 1, weight.get(), weight.get(), 1.0F}}};
  EXPECT_THROW(gpu_->linear(x.tensor(), {&op, 1}), std::invalid_argument);
}

GRAFT_ON_PATHS(AdaptersTest, Path::kPlain, Path::kMma, Path::kWgmma);

}  // namespace
}  // namespace graft::test
