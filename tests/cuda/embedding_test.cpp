#include <gmock/gmock.h>

#include "support.h"

namespace graft::test {
namespace {

class EmbeddingTest : public CudaTest {
 protected:
  std::vector<float> embed(const CanonicalWeight& weight, const std::vector<TokenId>& tokens) {
    const Operand out(*gpu_, static_cast<int>(tokens.size()), weight.cols);
    gpu_->embed(*gpu_->make_embedding_table(weight), tokens, out.tensor());
    return out.read();
  }

  static std::vector<float> rows_of(const CanonicalWeight& weight,
                                    const std::vector<TokenId>& tokens) {
    std::vector<float> values(product(tokens.size(), weight.cols));
    for (std::size_t i = 0; i < tokens.size(); ++i) {
      dequantize_row(weight, tokens[i], std::span(values).subspan(i * weight.cols));
    }
    return values;
  }
};

TEST_P(EmbeddingTest, EveryFormGivesItsExactValues) {
  const std::vector<TokenId> tokens{10, 0, 3, 10};
  for (const Form form : kAllForms) {
    for (const int cols : {1, 77, 2304}) {
      for (const Grouping grouping : {Grouping{32}, {20, true, DType::kF32}, {4096}}) {
        const CanonicalWeight weight = random_weight(form, 11, cols, grouping, random_);
        EXPECT_TRUE(same_bits(embed(weight, tokens), rows_of(weight, tokens)))
            << name_of(form) << ", " << cols << " columns in groups of " << grouping.group_size;
      }
    }
  }
}

TEST_P(EmbeddingTest, CodesMayBeStoredWordByWord) {
  CanonicalWeight weight = random_weight(Form::kInt4, 5, 64, {32}, random_);
  Codes& codes = std::get<AffineIntForm>(weight.form).codes;
  codes.row_stride_bytes = sizeof(std::uint32_t);
  codes.word_stride_bytes = 5 * sizeof(std::uint32_t);
  EXPECT_TRUE(same_bits(embed(weight, {4, 1}), rows_of(weight, {4, 1})));
}

TEST_P(EmbeddingTest, ATableStaysAsNarrowAsItWasStored) {
  const auto size_of_table = [&](Form form) {
    return gpu_->make_embedding_table(random_weight(form, 16, 128, {128}, random_))->size_bytes();
  };
  EXPECT_EQ(size_of_table(Form::kBf16), 16 * 128 * 2);
  EXPECT_EQ(size_of_table(Form::kInt4), 16 * (128 / 2 + sizeof(float) + 1));
}

TEST_P(EmbeddingTest, ASampledTokenIsEmbeddedBeforeTheHostKnowsIt) {
  const Operand logits(*gpu_, 1, 4, std::vector<float>{0, 1, 7, 2});
  const SamplingParams greedy{.temperature = 0};
  gpu_->sample(logits.tensor(), std::array{SampleOp{.params = &greedy, .token_slot = 9}});
  const CanonicalWeight weight = random_weight(Form::kF16, 4, 40, {}, random_);
  EXPECT_TRUE(same_bits(embed(weight, {1, token_in_slot(9)}), rows_of(weight, {1, 2})));
}

TEST_P(EmbeddingTest, NoTokensGiveNoRows) {
  EXPECT_THAT(embed(random_weight(Form::kF32, 4, 8, {}, random_), {}), testing::IsEmpty());
}

GRAFT_ON_PATHS(EmbeddingTest, cuda::Path::kPlain);

}  // namespace
}  // namespace graft::test
