#include <fmt/format.h>

#include <thread>

#include "linear_support.h"
#include "quant/canonical.h"

namespace graft::test {
namespace {

using cuda::Path;

struct Case {
  int rows;
  int cols;
  Grouping grouping;
};

// Sizes that are and are not multiples of each tile and chunk. The quantization groups are short,
// odd, shuffled, of every scale slot size, or too small for tensor cores.
const std::vector<Case> kCases = {
    {32, 128, {128, false, DType::kF16}},  {19, 328, {128, false, DType::kBF16}},
    {17, 70, {32, false, DType::kF32}},    {1, 7, {16, false, DType::kF16}},
    {20, 192, {64, true, DType::kF16}},    {33, 90, {24, false, DType::kF32}},
    {20, 301, {301, false, DType::kBF16}}, {130, 144, {48, false, DType::kF16}},
    {9, 131, {5, true, DType::kF32}},      {16, 1, {1, false, DType::kF32}},
};

class LinearTest : public CudaTest {
 protected:
  std::vector<float> multiply(const CanonicalWeight& weight, const std::vector<float>& x,
                              WeightUse use = WeightUse::kLayer) {
    return Layer(*gpu_, weight, {{0, static_cast<int>(x.size()) / weight.cols}}, use).run(x);
  }

  void expect_product(const CanonicalWeight& weight, const std::vector<float>& x,
                      WeightUse use = WeightUse::kLayer) {
    const int num_tokens = static_cast<int>(x.size()) / weight.cols;
    expect_layer(multiply(weight, x, use), GetParam(), weight, {{0, num_tokens}}, x);
  }
};

GroupScales* scales_in(CanonicalWeight& weight) {
  return std::visit(
      []<class F>(F& form) -> GroupScales* {
        if constexpr (std::is_same_v<F, DenseForm> || std::is_same_v<F, BlockForm>) {
          return nullptr;
        } else {
          return &form.scales;
        }
      },
      weight.form);
}

TEST_P(LinearTest, EveryFormGivesTheProductOfItsDefinition) {
  for (const Form form : kAllForms) {
    for (const Case& shape : kCases) {
      SCOPED_TRACE(fmt::format("{} [{}, {}]", name_of(form), shape.rows, shape.cols));
      expect_product(random_weight(form, shape.rows, shape.cols, shape.grouping, random_),
                     random_floats(product(3, shape.cols), random_));
    }
  }
}

// The bound on a long sum could hide one misplaced weight. Here each output is a single term.
TEST_P(LinearTest, EveryWeightIsInItsPlace) {
  constexpr int kCols = 136;
  std::vector<float> identity(product(kCols, kCols));
  for (int k = 0; k < kCols; ++k) identity[k * kCols + k] = 1;
  for (const Form form : {Form::kBf16, Form::kInt4, Form::kInt8, Form::kCodebook, Form::kFp8}) {
    SCOPED_TRACE(name_of(form));
    auto weight = random_weight(form, 18, kCols, {32, form == Form::kInt8}, random_);
    // The smallest FP8 codes times a small scale would be subnormal in FP16.
    if (GroupScales* scales = scales_in(weight)) {
      for (float& scale : scales->values) scale += std::copysign(0.25F, scale);
    }
    const std::vector<float> out = multiply(weight, identity);
    std::vector<float> row(kCols);
    const double relative = GetParam() == Path::kPlain ? 0 : term_error(GetParam(), weight);
    for (int n = 0; n < weight.rows; ++n) {
      dequantize_row(weight, n, row);
      for (int k = 0; k < kCols; ++k) {
        ASSERT_NEAR(out[k * weight.rows + n], row[k], std::abs(row[k]) * relative) << n << " " << k;
      }
    }
  }
}

// Integer sums are exact, so a lost or repeated term is detected however long the sum is.
TEST_P(LinearTest, SumsOfIntegersAreExactAtTheWidthsOfRealModels) {
  const std::vector<std::pair<Form, Case>> cases = {{Form::kInt4, {5, 576, {64}}},
                                                    {Form::kInt4, {17, 4096, {128, true}}},
                                                    {Form::kInt4, {3, 14336, {128}}},
                                                    {Form::kInt8, {5, 4304, {4304}}},
                                                    {Form::kInt4Symmetric, {1, 5376, {32}}}};
  for (const auto& [form, shape] : cases) {
    auto weight = random_weight(form, shape.rows, shape.cols, shape.grouping, random_);
    for (float& scale : scales_in(weight)->values) scale = scale < 0 ? -1 : 2;
    std::vector<float> x = random_floats(product(2, shape.cols), random_);
    for (float& value : x) value = std::round(4 * value) + 5;
    const std::vector<float> expected = Layer(*reference_, weight, {{0, 2}}).run(x);
    for (const bool splits : {false, true}) {
      tuning().split_k = splits;
      EXPECT_TRUE(all_near(multiply(weight, x), expected, 0)) << shape.cols << " " << splits;
    }
  }
}

TEST_P(LinearTest, ReadsCodesThatAreStoredByColumn) {
  auto weight = random_weight(Form::kInt4, 21, 200, {}, random_);
  Codes& codes = std::get<AffineIntForm>(weight.form).codes;
  codes.row_stride_bytes = 4;
  codes.word_stride_bytes = product(weight.rows, 4);
  expect_product(weight, random_floats(weight.cols, random_));
}

TEST_P(LinearTest, AnAdaptersBServesAsAWeight) {
  expect_product(random_dense(Form::kBf16, 70, 5, random_), random_floats(15, random_),
                 WeightUse::kAdapterB);
}

TEST_P(LinearTest, MagnitudesFarOutsideFp16KeepTheirPrecision) {
  constexpr int kRows = 4;
  constexpr int kCols = 96;
  const std::array<float, kRows> of_rows = {1e-20F, 1e-6F, 7e4F, 1e18F};
  const std::array<float, 3> of_tokens = {1e-12F, 1e5F, 1e13F};
  std::vector<float> x = random_floats(product(3, kCols), random_);
  for (std::size_t i = 0; i < x.size(); ++i) x[i] *= of_tokens.at(i / kCols);
  for (const Form form : {Form::kInt4, Form::kInt8, Form::kCodebook, Form::kFp8}) {
    SCOPED_TRACE(name_of(form));
    auto weight = random_weight(form, kRows, kCols, {32}, random_);
    std::vector<float>& scales = scales_in(weight)->values;
    for (std::size_t i = 0; i < scales.size(); ++i) scales[i] *= of_rows.at(i % kRows);
    expect_product(weight, x);
  }
  std::vector<float> values = random_floats(product(kRows, kCols), random_);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] *= of_rows.at(i / kCols);
  std::fill_n(values.begin(), kCols, 0.0F);
  expect_product(dense_weight(kRows, kCols, values), x);
}

// After scaling by the row's maximum, the small weights are FP16 subnormals, down to the smallest.
TEST_P(LinearTest, AWeightFarBelowItsRowsLargestSurvives) {
  const std::vector<float> row = {1, 0x1p-29F, -0x1.8p-33F, 0x1p-38F};
  std::vector<float> identity(16);
  for (int k = 0; k < 4; ++k) identity[5 * k] = 1;
  EXPECT_TRUE(all_near(multiply(dense_weight(1, 4, row), identity), row, 0));
}

TEST_P(LinearTest, TheLargestCodesDoNotOverflow) {
  constexpr float kScale = 255.0F / 128;  // just below a power of two, and its sums are exact
  for (const int bits : {4, 8}) {
    for (const std::uint8_t byte : {0x00, 0xFF}) {
      const auto bytes = std::make_shared<std::vector<std::byte>>(256, std::byte{byte});
      const auto zero = static_cast<std::uint8_t>(byte == 0 ? 255 : 0);
      const AffineIntForm form{{bits, bytes->data(), 256, 4, bytes}, {256, {}, {kScale}}, {zero}};
      expect_product({1, 256, form}, std::vector(256, 1.0F));
    }
  }
}

TEST_P(LinearTest, EveryVariantGivesTheSameBits) {
  const std::vector<std::pair<Form, int>> forms = {{Form::kInt4, 128}, {Form::kInt4, 32},
                                                   {Form::kInt8, 16},  {Form::kCodebook, 64},
                                                   {Form::kFp8, 128},  {Form::kBf16, 0}};
  for (const auto& [form, group_size] : forms) {
    const auto weight = random_weight(form, 20, 300, {group_size}, random_);
    const std::vector<float> x = random_floats(product(9, weight.cols), random_);
    const Layer layer(*gpu_, weight, {{0, 9}});
    tuning() = {};
    const std::vector<float> expected = layer.run(x);
    for (const cuda::Tuning& variant : matmul_variants()) {
      // The other forms differ only in their main loops, which split-K does not affect.
      if (*variant.split_k && form != Form::kInt4) continue;
      tuning() = variant;
      EXPECT_TRUE(same_bits(layer.run(x), expected))
          << name_of(form) << ", " << *variant.tile_tokens << ", " << *variant.split_k;
    }
  }
}

// K is large enough for the deepest pipeline to wrap around its ring of stages.
TEST_P(LinearTest, ARowHasTheSameBitsInEveryBatch) {
  constexpr int kTokens = 140;
  const auto weight = random_weight(Form::kInt4, 20, 1408, {}, random_);
  const std::vector<float> x = random_floats(product(kTokens, weight.cols), random_);
  const Layer layer(*gpu_, weight, {{0, kTokens}});
  tuning().split_k = false;
  const std::vector<float> whole = layer.run(x);
  expect_layer(whole, GetParam(), weight, {{0, kTokens}}, x);
  int begin = 0;
  for (const int size : {1, 2, 3, 13, 30, 61}) {
    tuning().split_k = size < 4;
    EXPECT_TRUE(same_bits(layer.run(rows_in(x, weight.cols, begin, begin + size)),
                          rows_in(whole, weight.rows, begin, begin + size)))
        << size;
    begin += size;
  }
}

TEST_P(LinearTest, TokenTilesInSeveralBandsCoverEveryToken) {
  tuning().tile_tokens = 8;
  const auto weight = random_weight(Form::kF16, 130, 16, {}, random_);
  expect_product(weight, random_floats(product(17 * 8 - 3, weight.cols), random_));
}

TEST_P(LinearTest, AShareOfTheOutputsHasTheBitsOfTheWhole) {
  constexpr int kFirst = 112;
  constexpr int kCount = 35;
  for (const Form form : {Form::kInt4, Form::kF32}) {
    const auto weight = random_weight(form, kFirst + kCount, 384, {}, random_);
    const std::vector<float> x = random_floats(weight.cols, random_);
    EXPECT_TRUE(same_bits(multiply(rows_of(weight, kFirst, kCount), x),
                          std::span<const float>(multiply(weight, x)).subspan(kFirst)));
  }
}

TEST_P(LinearTest, PackingAddsLittleToAWeight) {
  constexpr int kRows = 256;
  constexpr int kCols = 2048;
  const auto bits_per_value = [&](Form form, const Grouping& grouping) {
    const auto weight = random_weight(form, kRows, kCols, grouping, random_);
    return static_cast<double>(gpu_->make_weight(weight, WeightUse::kLayer)->size_bytes()) * 8 /
           (kRows * kCols);
  };
  // The overhead is at most a float and a byte per group, and 32 bits per row and per column.
  constexpr double kOfLines = 32.0 / kRows + 32.0 / kCols;
  EXPECT_LE(bits_per_value(Form::kInt4, {128}), 4 + 40.0 / 128 + kOfLines);
  EXPECT_LE(bits_per_value(Form::kInt4, {128, true}), 4 + 40.0 / 128 + kOfLines);
  EXPECT_LE(bits_per_value(Form::kInt4, {8}), 4 + 40.0 / 8 + kOfLines);
  EXPECT_LE(bits_per_value(Form::kCodebook, {64}), 4 + 32.0 / 64 + kOfLines);
  EXPECT_LE(bits_per_value(Form::kFp8, {128}), 8 + 32.0 / 128 + kOfLines);
  EXPECT_LE(bits_per_value(Form::kBf16, {}), 16 + kOfLines);
}

TEST_P(LinearTest, WeightsMayBeMadeOnSeveralThreads) {
  const auto weight = random_weight(Form::kInt4, 40, 256, {64, true}, random_);
  std::array<std::optional<Layer>, 3> layers;
  {
    std::vector<std::jthread> threads;
    threads.reserve(layers.size());
    for (auto& layer : layers) {
      threads.emplace_back([&] { layer.emplace(*gpu_, weight, std::vector<SegmentSpec>{{0, 1}}); });
    }
  }
  const std::vector<float> x = random_floats(weight.cols, random_);
  for (const auto& layer : layers) expect_layer(layer->run(x), GetParam(), weight, {{0, 1}}, x);
}

GRAFT_ON_PATHS(LinearTest, Path::kPlain, Path::kMma, Path::kWgmma);

}  // namespace
}  // namespace graft::test
