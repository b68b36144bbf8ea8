#include <fmt/format.h>

#include <cmath>
#include <cstring>
#include <numeric>

#include "support/backends.h"

namespace graft::test {
namespace {

struct Case {
  int rows;
  int cols;
  Grouping grouping;
};

// Sizes that are and are not multiples of each tile, line, block and slab, with short and oddly
// sized quantization groups.
const std::vector<Case> kCases = {
    {64, 128, {128, false, DType::kF16}},  {83, 328, {128, false, DType::kBF16}},
    {17, 70, {32, false, DType::kF32}},    {1, 7, {16, false, DType::kF16}},
    {70, 192, {64, true, DType::kF16}},    {33, 99, {24, false, DType::kF32}},
    {20, 301, {301, false, DType::kBF16}}, {130, 144, {48, false, DType::kF16}},
};

Matrix multiply(Backend& backend, const Weight& weight, Tensor x) {
  Matrix out(x.rows, weight.rows());
  backend.linear(x, std::array{LinearOp{&weight, out.tensor(), {{0, x.rows}}}});
  return out;
}

// The error allowed in each term w * x of a sum: relative * |w * x| + x_step * |w| + weight_step *
// |x| * max|w|, with the maximum taken over the weight's row.
struct Slack {
  double relative = 2e-6;
  double x_step = 0;
  double weight_step = 0;
};

// Compares with a double-precision matmul of the dequantized weight.
void expect_product(Matrix actual, const CanonicalWeight& weight, Matrix& x, const Slack& slack) {
  std::vector<float> row(weight.cols);
  for (int n = 0; n < weight.rows; ++n) {
    dequantize_row(weight, n, row);
    const double largest =
        std::abs(*std::ranges::max_element(row, {}, [](float w) { return std::abs(w); }));
    for (int t = 0; t < x.rows; ++t) {
      double exact = 0;
      double bound = 0;
      for (int k = 0; k < weight.cols; ++k) {
        const double term = double{row[k]} * x.at(t, k);
        exact += term;
        bound += std::abs(term) * slack.relative + std::abs(row[k]) * slack.x_step +
                 std::abs(x.at(t, k)) * largest * slack.weight_step;
      }
      ASSERT_NEAR(actual.at(t, n), exact, bound) << "token " << t << ", output " << n;
    }
  }
}

// Values that neither int8 nor BF16 rounds, and that drive every integer sum to its extremes.
Matrix signs(int rows, int cols, Random& random) {
  Matrix x(rows, cols);
  for (float& value : x.values) value = static_cast<float>(random() % 3) - 1.0F;
  std::fill_n(x.values.begin(), cols, 1.0F);
  return x;
}

using LinearTest = KernelTest;

TEST_P(LinearTest, EveryFormGivesTheProductOfItsDefinition) {
  for (const Form form : kAllForms) {
    for (const Case& shape : kCases) {
      SCOPED_TRACE(fmt::format("{} [{}, {}]", name_of(form), shape.rows, shape.cols));
      const auto weight = random_weight(form, shape.rows, shape.cols, shape.grouping, random_);
      Matrix x = signs(7, shape.cols, random_);
      for (Backend* backend : {reference_.get(), unrounded_.get(), tuned_.get()}) {
        if (backend == tuned_.get() && form == Form::kCodebook) continue;  // its table is rounded
        const auto packed = backend->make_weight(weight, WeightUse::kLayer);
        expect_product(multiply(*backend, *packed, x.tensor()), weight, x, {});
      }
    }
  }
}

TEST_P(LinearTest, RoundingToInt8ErrsByAtMostHalfAStep) {
  constexpr double kHalfStep = 0.5 / 127;
  for (const Form form : {Form::kInt4, Form::kInt8, Form::kE2M1, Form::kCodebook, Form::kF16}) {
    SCOPED_TRACE(name_of(form));
    const auto weight = random_weight(form, 40, 200, {200}, random_);
    Matrix x(3, weight.cols, random_);
    const auto packed = tuned_->make_weight(weight, WeightUse::kHead);
    const bool rounds_weights = form == Form::kCodebook || form == Form::kF16;
    // A dense head's scale is rounded up to BF16, by less than 2^-7.
    const double weight_step = rounds_weights ? kHalfStep * (1 + 0x1p-7) : 0;
    expect_product(multiply(*tuned_, *packed, x.tensor()), weight, x,
                   {2e-6, kHalfStep, weight_step});
  }
}

TEST_P(LinearTest, RoundingToInt16ErrsByAtMostHalfAStep) {
  constexpr double kHalfStep = 0.5 * 16 / 46300;  // of a slab whose values all have the magnitude 1
  for (const Form form : {Form::kF32, Form::kF16, Form::kBf16}) {
    for (const Case& shape : kCases) {
      SCOPED_TRACE(fmt::format("{} [{}, {}]", name_of(form), shape.rows, shape.cols));
      const auto weight = random_weight(form, shape.rows, shape.cols, {}, random_);
      Matrix x(29, weight.cols, random_);
      const auto packed = tuned_->make_weight(weight, WeightUse::kPrefillLayer);
      Matrix whole = multiply(*tuned_, *packed, x.tensor());
      expect_product(whole, weight, x, {2e-6, kHalfStep, kHalfStep});
      for (int size = 1, begin = 0; size <= 7; begin += size++) {
        Matrix part = multiply(*tuned_alone_, *packed, x.tensor().slice(begin, begin + size));
        EXPECT_TRUE(same_bits(part.tensor(), whole.tensor().slice(begin, begin + size))) << size;
      }
    }
  }
}

// A row times itself is the largest sum that its scale allows.
TEST_P(LinearTest, Int16SumsOverflowAtNoMagnitude) {
  Matrix rows(4, 512, random_);
  std::fill_n(rows.values.begin(), 512, 1.0F);
  std::fill_n(&rows.at(1, 0), 512, 0.0F);
  rows.at(1, 2) = rows.at(1, 3) = -1.0F;
  rows.at(2, 300) = 1e4F;
  const auto packed = tuned_->make_weight(dense_weight(rows.rows, rows.cols, rows.values),
                                          WeightUse::kPrefillLayer);
  for (const float factor : {1.0F, -1.0F, 1e-25F, 1e25F}) {
    Matrix x = rows;
    tuned_->scale(x.tensor(), factor);
    Matrix out = multiply(*tuned_, *packed, x.tensor());
    for (int t = 0; t < rows.rows; ++t) {
      const float* row = rows.tensor().row(t);
      const double exact = std::inner_product(row, row + rows.cols, row, 0.0);
      EXPECT_NEAR(out.at(t, t) / factor, exact, exact * 4e-4) << t << " times " << factor;
    }
  }
  rows.at(0, 40) = NAN;
  rows.at(2, 5) = INFINITY;
  Matrix out = multiply(*tuned_, *packed, rows.tensor());
  for (int t = 0; t < rows.rows; ++t) EXPECT_EQ(std::isfinite(out.at(t, 1)), t % 2 == 1) << t;
}

TEST_P(LinearTest, AnActivatedProductHasTheBitsOfItsTwoSteps) {
  Matrix x(40, 160, random_);
  const auto weight = tuned_->make_weight(random_weight(Form::kF32, 150, x.cols, {}, random_),
                                          WeightUse::kPrefillLayer);
  Matrix expected = multiply(*tuned_alone_, *weight, x.tensor());
  tuned_alone_->activate(expected.tensor(), Activation::kGelu, {});
  Matrix out(x.rows, weight->rows());
  tuned_->gated_linear(x.tensor(),
                       std::array{LinearOp{weight.get(), out.tensor(), {{0, 7}, {7, x.rows}}}},
                       out.tensor(), {}, Activation::kGelu);
  EXPECT_TRUE(same_bits(out.tensor(), expected.tensor()));
}

TEST_P(LinearTest, TheTableOfBitsandbytesFp4IsNotRounded) {
  const auto weight = random_bitsandbytes_fp4(70, 320, random_);
  const auto packed = tuned_->make_weight(weight, WeightUse::kLayer);
  for (const int tokens : {1, 3, 7, 30}) {
    Matrix x = signs(tokens, weight.cols, random_);
    expect_product(multiply(*tuned_, *packed, x.tensor()), weight, x, {});
  }
}

TEST_P(LinearTest, OutliersCostTheRestOfTheirBlockNoPrecision) {
  for (const Form form : {Form::kInt4, Form::kInt8, Form::kE2M1}) {
    for (const int tokens : {1, 7}) {
      const auto weight = random_weight(form, 70, 328, {tokens == 1 ? 32 : 128}, random_);
      Matrix x = signs(tokens, weight.cols, random_);
      for (int i = 0; i < 8 * tokens; ++i) x.at(i % tokens, random_() % x.cols) = 1234.5F;
      const auto packed = tuned_->make_weight(weight, WeightUse::kLayer);
      expect_product(multiply(*tuned_, *packed, x.tensor()), weight, x, {});
    }
  }
}

TEST_P(LinearTest, OfTooManyOutliersTheLargestAreSetAside) {
  const auto weight = random_weight(Form::kInt4, 20, 1024, {}, random_);
  Matrix x(1, weight.cols);
  std::fill_n(x.values.begin(), 30, 500.0F);
  x.at(0, 77) = -12345.0F;
  const auto packed = tuned_->make_weight(weight, WeightUse::kLayer);
  expect_product(multiply(*tuned_, *packed, x.tensor()), weight, x, {});
}

TEST_P(LinearTest, SumsOfTheLargestCodesDoNotOverflow) {
  for (const int bits : {4, 8}) {
    for (const std::uint8_t byte : {0x00, 0xFF}) {
      const auto bytes = std::make_shared<std::vector<std::byte>>(256, std::byte{byte});
      const auto zero = static_cast<std::uint8_t>(byte == 0 ? (1 << bits) - 1 : 0);
      const CanonicalWeight weight{
          1, 256, AffineIntForm{{bits, bytes->data(), 256, 4, bytes}, {256, {}, {1.0F}}, {zero}}};
      Matrix x(5, 256);
      std::ranges::fill(x.values, 1.0F);
      std::fill_n(x.values.begin(), 256, -1.0F);
      const auto packed = tuned_->make_weight(weight, WeightUse::kLayer);
      expect_product(multiply(*tuned_, *packed, x.tensor()), weight, x, {});
    }
  }
}

TEST_P(LinearTest, WithoutInt8RoundingActivationsKeepTheirPrecision) {
  const auto weight = random_weight(Form::kInt4, 40, 256, {}, random_);
  Matrix x(9, weight.cols, random_);
  const auto packed = unrounded_->make_weight(weight, WeightUse::kLayer);
  expect_product(multiply(*unrounded_, *packed, x.tensor()), weight, x, {});
}

TEST_P(LinearTest, ARowHasTheSameBitsInEveryBatchAndOnAnyThreads) {
  for (const Form form : kAllForms) {
    const auto weight = random_weight(form, 83, 288, {form == Form::kInt4 ? 128 : 32}, random_);
    Matrix x(140, weight.cols, random_);
    for (std::size_t i = 0; i < x.values.size(); i += 101) x.values[i] *= 50;  // outliers
    for (Backend* backend : {tuned_.get(), unrounded_.get()}) {
      const auto packed = backend->make_weight(weight, WeightUse::kLayer);
      Matrix whole = multiply(*backend, *packed, x.tensor());
      for (int size = 1, begin = 0; size <= 8; begin += size++) {
        Matrix part = multiply(*tuned_alone_, *packed, x.tensor().slice(begin, begin + size));
        EXPECT_TRUE(same_bits(part.tensor(), whole.tensor().slice(begin, begin + size)))
            << name_of(form) << " in a batch of " << size;
      }
    }
  }
}

TEST_P(LinearTest, ANonFiniteInputSpoilsItsOwnRowAndNoOther) {
  for (const Form form : kAllForms) {
    const auto packed =
        tuned_->make_weight(random_weight(form, 20, 96, {32}, random_), WeightUse::kLayer);
    Matrix x(3, 96, random_);
    x.at(0, 40) = NAN;
    x.at(2, 5) = INFINITY;
    Matrix out = multiply(*tuned_, *packed, x.tensor());
    for (int n = 0; n < out.cols; ++n) {
      EXPECT_FALSE(std::isfinite(out.at(0, n))) << name_of(form);
      EXPECT_TRUE(std::isfinite(out.at(1, n))) << name_of(form);
      EXPECT_FALSE(std::isfinite(out.at(2, n))) << name_of(form);
    }
  }
}

TEST_P(LinearTest, PackingKeepsAWeightAsSmallAsItWasStored) {
  constexpr int kValues = 64 * 1024;
  const auto bits_per_value = [&](Form form, int group_size) {
    const auto weight = random_weight(form, 64, 1024, {group_size}, random_);
    return static_cast<double>(tuned_->make_weight(weight, WeightUse::kLayer)->size_bytes()) * 8 /
           kValues;
  };
  EXPECT_DOUBLE_EQ(bits_per_value(Form::kInt4, 128), 4 + 24.0 / 128);
  EXPECT_DOUBLE_EQ(bits_per_value(Form::kInt4Symmetric, 32), 4 + 16.0 / 32);
  EXPECT_DOUBLE_EQ(bits_per_value(Form::kFp8, 128), 8 + 16.0 / 128);
  EXPECT_DOUBLE_EQ(bits_per_value(Form::kBf16, 0), 16);
}

// Widths of one block, of a part of a slab, and of several records.
std::vector<int> widths_for(const BlockScheme& scheme) {
  return scheme.block_cols == 32 ? std::vector{32, 288} : std::vector{512};
}

TEST_P(LinearTest, EveryBlockTypeGivesTheProductOfItsDefinition) {
  for (const BlockScheme& scheme : block_schemes()) {
    for (const int cols : widths_for(scheme)) {
      SCOPED_TRACE(fmt::format("{} with {} columns", scheme.name, cols));
      CanonicalWeight weight = random_blocks(scheme, 67, cols, random_);
      if (scheme.has_minimums) {
        std::vector<std::int32_t>& order = std::get<BlockForm>(weight.form).column_order;
        order.resize(cols);
        std::iota(order.begin(), order.end(), 0);
        std::ranges::shuffle(order, random_);
      }
      Matrix x = signs(4, cols, random_);
      for (int i = 0; i < cols / 64; ++i) x.at(1, random_() % cols) = 123.5F;  // outliers
      for (Backend* backend : {unrounded_.get(), tuned_.get()}) {
        const auto packed = backend->make_weight(weight, WeightUse::kLayer);
        expect_product(multiply(*backend, *packed, x.tensor()), weight, x, {});
      }
    }
  }
}

TEST_P(LinearTest, WithoutInt8RoundingBlocksKeepTheirExactValues) {
  Matrix identity(256, 256);
  for (int i = 0; i < identity.rows; ++i) identity.at(i, i) = 1;
  for (const BlockScheme& scheme : block_schemes()) {
    const CanonicalWeight weight = random_blocks(scheme, 2, 256, random_);
    const auto packed = unrounded_->make_weight(weight, WeightUse::kLayer);
    expect_product(multiply(*unrounded_, *packed, identity.tensor()), weight, identity, {0});
  }
}

TEST_P(LinearTest, SumsOfBlocksWithTheLargestCodesDoNotOverflow) {
  Matrix x(2, 256);
  std::ranges::fill(x.values, 1.0F);
  std::fill_n(x.values.begin(), 256, -1.0F);
  for (const BlockScheme& scheme : block_schemes()) {
    for (const std::uint8_t byte : {0x00, 0x77, 0x80, 0xFF}) {
      SCOPED_TRACE(fmt::format("{} of {}", scheme.name, byte));
      StoredTensor tensor = *random_blocks(scheme, 1, 256, random_).stored_rows();
      std::vector<std::byte> bytes(tensor.bytes.size(), std::byte{byte});
      const int factor_bytes = scheme.type == BlockType::kMxfp4 ? 1 : (scheme.has_minimums ? 4 : 2);
      for (std::size_t at = scheme.scale_offset; at < bytes.size(); at += scheme.block_bytes) {
        std::memcpy(&bytes[at], &tensor.bytes[at], factor_bytes);
      }
      tensor.bytes = bytes;
      const CanonicalWeight weight = block_weight(tensor);
      const auto packed = tuned_->make_weight(weight, WeightUse::kLayer);
      expect_product(multiply(*tuned_, *packed, x.tensor()), weight, x, {});
    }
  }
}

TEST_P(LinearTest, ARowOfBlocksHasTheSameBitsInEveryBatch) {
  for (const BlockScheme& scheme : block_schemes()) {
    const auto weight = random_blocks(scheme, 83, widths_for(scheme).back(), random_);
    Matrix x(11, weight.cols, random_);
    for (std::size_t i = 0; i < x.values.size(); i += 101) x.values[i] *= 50;  // outliers
    const auto packed = tuned_->make_weight(weight, WeightUse::kLayer);
    Matrix whole = multiply(*tuned_, *packed, x.tensor());
    for (int size = 1, begin = 0; size <= 4; begin += size++) {
      Matrix part = multiply(*tuned_alone_, *packed, x.tensor().slice(begin, begin + size));
      EXPECT_TRUE(same_bits(part.tensor(), whole.tensor().slice(begin, begin + size)))
          << scheme.name << " in a batch of " << size;
    }
  }
}

TEST_P(LinearTest, PackingKeepsBlocksWithinATenthOfTheirStoredSize) {
  for (const BlockScheme& scheme : block_schemes()) {
    const CanonicalWeight weight = random_blocks(scheme, 64, 1024, random_);
    EXPECT_LE(tuned_->make_weight(weight, WeightUse::kLayer)->size_bytes() * 10,
              weight.stored_rows()->bytes.size() * 11)
        << scheme.name;
  }
}

// Two layers of different formats on one input. Rows 0 to 2 have no adapter; the others have one of
// three, of different ranks and types, one with a gain and another with a bias.
class AdaptedLayers {
 public:
  static constexpr int kTokens = 40;
  static constexpr int kInputs = 160;

  explicit AdaptedLayers(Backend& backend) : backend_(backend) {
    add_layer(Form::kInt4, 70, {32, true});
    add_layer(Form::kBf16, 21, {});
  }

  std::vector<Matrix> run(Tensor x, int first_row) {
    std::vector<Matrix> outputs;
    std::vector<LinearOp> ops = ops_;
    outputs.reserve(ops.size());
    for (LinearOp& op : ops) {
      op.out = outputs.emplace_back(x.rows, op.weight->rows()).tensor();
      for (LinearSegment& segment : op.segments) {
        segment.begin = std::clamp(segment.begin - first_row, 0, x.rows);
        segment.end = std::clamp(segment.end - first_row, 0, x.rows);
      }
      std::erase_if(op.segments, [](const LinearSegment& s) { return s.begin == s.end; });
    }
    backend_.linear(x, ops);
    return outputs;
  }

 private:
  const Weight* make(Form form, int rows, int cols, WeightUse use, const Grouping& grouping = {}) {
    const auto weight = random_weight(form, rows, cols, grouping, random_);
    return weights_.emplace_back(backend_.make_weight(weight, use)).get();
  }

  void add_layer(Form form, int outputs, const Grouping& grouping) {
    const auto adapted = [&](int begin, int end, Form type, int rank) {
      return LinearSegment{begin, end, make(type, rank, kInputs, WeightUse::kAdapterA),
                           make(type, outputs, rank, WeightUse::kAdapterB), 0.5F};
    };
    LinearOp op{make(form, outputs, kInputs, WeightUse::kLayer, grouping)};
    op.segments = {{0, 3},
                   adapted(3, 4, Form::kF16, 1),
                   adapted(4, 9, Form::kF32, 7),
                   adapted(9, kTokens, Form::kBf16, 72)};
    op.segments[2].gain =
        vectors_.emplace_back(backend_.make_vector(random_floats(outputs, random_))).get();
    op.segments[3].bias =
        vectors_.emplace_back(backend_.make_vector(random_floats(outputs, random_))).get();
    ops_.push_back(op);
  }

  Backend& backend_;
  Random random_{11};
  std::vector<std::unique_ptr<Weight>> weights_;
  std::vector<std::unique_ptr<Vector>> vectors_;
  std::vector<LinearOp> ops_;
};

TEST_P(LinearTest, AdaptersGainsAndBiasesMatchTheReference) {
  Matrix x = signs(AdaptedLayers::kTokens, AdaptedLayers::kInputs, random_);
  auto expected = AdaptedLayers(*reference_).run(x.tensor(), 0);
  auto actual = AdaptedLayers(*tuned_).run(x.tensor(), 0);
  for (std::size_t layer = 0; layer < expected.size(); ++layer) {
    for (int t = 0; t < x.rows; ++t) {
      double error = 0;
      double size = 0;
      for (int n = 0; n < expected[layer].cols; ++n) {
        error = std::hypot(error, actual[layer].at(t, n) - expected[layer].at(t, n));
        size = std::hypot(size, expected[layer].at(t, n));
      }
      // Rounding A, B and their intermediate to int16 costs each about 2^-13.
      EXPECT_LE(error, size * 3 * 0x1p-13) << "layer " << layer << ", token " << t;
    }
  }
}

TEST_P(LinearTest, AnAdaptedRowHasTheSameBitsAloneAndAmongOtherAdapters) {
  Matrix x(AdaptedLayers::kTokens, AdaptedLayers::kInputs, random_);
  auto together = AdaptedLayers(*tuned_).run(x.tensor(), 0);
  AdaptedLayers layers(*tuned_alone_);
  for (int t = 0; t < x.rows; ++t) {
    auto alone = layers.run(x.tensor().slice(t, t + 1), t);
    for (std::size_t layer = 0; layer < alone.size(); ++layer) {
      EXPECT_TRUE(same_bits(alone[layer].tensor(), together[layer].tensor().slice(t, t + 1))) << t;
    }
  }
}

TEST_P(LinearTest, AGatedProductHasTheBitsOfItsThreeSteps) {
  constexpr int kOutputs = 150;
  Matrix x(40, 160, random_);
  std::vector<std::unique_ptr<Weight>> weights;
  const auto make = [&](Form form, int rows, int cols) {
    const auto weight = random_weight(form, rows, cols, {}, random_);
    return weights.emplace_back(tuned_->make_weight(weight, WeightUse::kLayer)).get();
  };
  const auto bias = tuned_->make_vector(random_floats(kOutputs, random_));
  const auto op_for = [&](Matrix& out, int begin, int end) {
    const LinearSegment adapted{
        2,       end - begin, make(Form::kF16, 4, x.cols), make(Form::kF16, kOutputs, 4), 0.5F,
        nullptr, bias.get()};
    return LinearOp{make(Form::kInt4, kOutputs, x.cols),
                    out.tensor().slice(begin, end),
                    {{0, 2}, adapted},
                    begin};
  };
  // Gate and up may switch weights at the same row, as in MoE, or at different rows.
  for (const int cut_of_up : {7, 30}) {
    Matrix gate(x.rows, kOutputs);
    Matrix up(x.rows, kOutputs);
    const std::array ops = {op_for(gate, 0, 7), op_for(up, 0, cut_of_up), op_for(gate, 7, x.rows),
                            op_for(up, cut_of_up, x.rows)};
    tuned_alone_->linear(x.tensor(), ops);
    Matrix expected = gate;
    tuned_alone_->activate(expected.tensor(), Activation::kSilu, up.tensor());
    tuned_->gated_linear(x.tensor(), ops, gate.tensor(), up.tensor(), Activation::kSilu);
    EXPECT_TRUE(same_bits(gate.tensor(), expected.tensor())) << cut_of_up;
  }
}

GRAFT_ON_EVERY_INSTRUCTION_SET(LinearTest);

}  // namespace
}  // namespace graft::test
