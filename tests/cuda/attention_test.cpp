#include <gmock/gmock.h>

#include <limits>

#include "attention_problem.h"
#include "support/latent_problem.h"

namespace graft::test {
namespace {

using Problem = AttentionProblem;
using ::testing::Each;
using ::testing::IsNan;

constexpr std::array kKvTypes = {KvType::kAuto, KvType::kFp8E4M3, KvType::kFp8E5M2, KvType::kInt8};

class AttentionTest : public CudaTest {
 protected:
  // Results are averages of values below 1, and float32 sums of hundreds of terms err by under
  // 1e-5. Tensor cores round four operands by up to 2^-11 each: the query and the decoded key
  // (which perturb a score of about 1, and so its softmax weight), the weight, and the decoded
  // value.
  [[nodiscard]] static double tolerance() {
    return GetParam() == cuda::Path::kPlain ? 1e-5 : 4 * 0x1p-11;
  }

  ::testing::AssertionResult matches_reference(const Problem& problem, int first = 0) {
    return all_near(problem.run(*gpu_, first), problem.run(*reference_, first), tolerance());
  }
};

TEST_P(AttentionTest, MatchesTheReferenceWithEveryHeadSizeAndCacheType) {
  for (const int head_dim : {7, 8, 20, 32, 64, 72, 80, 88, 96, 128, 160, 256, 264, 512, 520}) {
    for (const KvType type : kKvTypes) {
      const Heads heads{4, 2, head_dim, {}, type};
      EXPECT_TRUE(matches_reference(Problem(heads, 67, random_), 62)) << heads;
    }
  }
}

TEST_P(AttentionTest, MatchesTheReferenceOnAPromptOfManyRows) {
  for (const Heads& heads : {Heads{7, 1, 16, {37}}, Heads{2, 2, 32, {.chunk = 45}},
                             Heads{1, 1, 128}, Heads{1, 1, 256, {1}}, Heads{1, 1, 512}}) {
    EXPECT_TRUE(matches_reference(Problem(heads, 90, random_))) << heads;
  }
  EXPECT_TRUE(matches_reference(Problem({70, 1, 8}, 3, random_)));
}

TEST_P(AttentionTest, EveryKeyInReachCountsOnceAndNoOther) {
  // With equal scores every weight is exactly 1, so only float32 sums round. One key more or less
  // would move a mean of 1,500 values by about 3e-4.
  for (const AttentionWindow attention_window :
       {AttentionWindow{}, AttentionWindow{.window = 1020}, AttentionWindow{.chunk = 1533}}) {
    Problem problem({1, 1, 8, attention_window}, 1540, random_);
    std::ranges::fill(problem.q, 0.0F);
    EXPECT_TRUE(all_near(problem.run(*gpu_, 1528), problem.run(*reference_, 1528), 1e-6));
  }
}

TEST_P(AttentionTest, GivesTheSameBitsHoweverASequenceIsCut) {
  for (const Heads& heads :
       {Heads{4, 1, 64}, Heads{2, 2, 20, {.chunk = 45}}, Heads{7, 1, 16, {37}, KvType::kInt8},
        Heads{2, 1, 80, {1}, KvType::kFp8E4M3}, Heads{2, 1, 512, {20}}}) {
    const Problem problem(heads, 72, random_);
    const auto whole = problem.run(*gpu_, 30);
    EXPECT_TRUE(same_bits(problem.run(*gpu_, 30, 13), whole)) << heads;
    EXPECT_TRUE(same_bits(problem.run(*gpu_, 62, 1), problem.rows(whole, 32, 42))) << heads;
  }
}

TEST_P(AttentionTest, GivesTheSameBitsHoweverSpansAreSharedAmongBlocks) {
  // The last tokens cross a KV block boundary, a key span boundary and the attention window's edge.
  for (const Heads& heads : {Heads{6, 2, 16}, Heads{2, 1, 8, {.window = 1025}, KvType::kInt8},
                             Heads{2, 1, 8, {.chunk = 1537}}, Heads{1, 1, 264, {.window = 513}}}) {
    const Problem problem(heads, 1540, random_);
    const auto store = problem.make_store(*gpu_);
    tuning().split_kv = false;
    problem.step(*gpu_, *store, {problem.span(0, 1540)}, Problem::kStores);
    const auto attend = [&](int begin, int end) {
      return problem.step(*gpu_, *store, {problem.span(begin, end)}, Problem::kAttends);
    };
    const auto whole = attend(1532, 1540);
    EXPECT_TRUE(all_near(whole, problem.run(*reference_, 1532), tolerance())) << heads;
    tuning().split_kv = true;
    EXPECT_TRUE(same_bits(attend(1532, 1540), whole)) << heads;
    EXPECT_TRUE(same_bits(attend(1535, 1536), problem.rows(whole, 3, 4))) << heads;
    EXPECT_TRUE(same_bits(attend(1539, 1540), problem.rows(whole, 7, 8))) << heads;
  }
}

TEST_P(AttentionTest, CapsAndSinksMatchTheReferenceAndKeepTheirBitsWhenKeysAreSplit) {
  for (const Heads& heads : {Heads{6, 2, 16}, Heads{2, 1, 264, {9}, KvType::kInt8}}) {
    Problem problem(heads, 516, random_);
    problem.score_cap = 0.8F;
    problem.sinks = random_floats(product(516, heads.num_heads), random_);
    for (float& sink : problem.sinks) sink *= 10;
    tuning().split_kv = false;
    const auto whole = problem.run(*gpu_, 510);
    EXPECT_TRUE(all_near(whole, problem.run(*reference_, 510), tolerance())) << heads;
    tuning().split_kv = true;
    EXPECT_TRUE(same_bits(problem.run(*gpu_, 510, 4), whole)) << heads;
  }
}

TEST_P(AttentionTest, ABatchGivesTheBitsOfItsSequencesAlone) {
  // The sequences share a prompt, and read blocks that the last one fills in the same
  // step.
  Problem problem({4, 2, 32}, 80, random_);
  const auto alone = problem.run(*gpu_);
  std::ranges::reverse(problem.blocks);
  const auto batch = problem.step(
      *gpu_, *problem.make_store(*gpu_),
      {problem.span(79, 80), problem.span(9, 9), problem.span(40, 79), problem.span(0, 40)});
  EXPECT_TRUE(same_bits(problem.rows(batch, 0, 1), problem.rows(alone, 79, 80)));
  EXPECT_TRUE(same_bits(problem.rows(batch, 1, 40), problem.rows(alone, 40, 79)));
  EXPECT_TRUE(same_bits(problem.rows(batch, 40, 80), problem.rows(alone, 0, 40)));
}

TEST_P(AttentionTest, SomeOfTheHeadsGiveTheBitsThatTheyHaveAmongAll) {
  const Problem all({6, 2, 16, {}, KvType::kFp8E5M2}, 40, random_);
  const auto last_head = [&](const std::vector<float>& values) {
    const std::size_t cols = values.size() / all.num_tokens;
    std::vector<float> kept;
    for (std::size_t end = cols; end <= values.size(); end += cols) {
      kept.insert(kept.end(), values.data() + end - 16, values.data() + end);
    }
    return kept;
  };
  Problem one({1, 1, 16, {}, KvType::kFp8E5M2}, 40, random_);
  one.layout.value_scales = {all.layout.value_scales.back()};
  one.q = last_head(all.q);
  one.k = last_head(all.k);
  one.v = last_head(all.v);
  EXPECT_TRUE(same_bits(one.run(*gpu_), last_head(all.run(*gpu_))));
}

TEST_P(AttentionTest, TheTokensOfAnImageSeeEachOtherWhereverTheStepsAroundItEnd) {
  for (const AttentionWindow attention_window : {AttentionWindow{}, AttentionWindow{.window = 9}}) {
    Problem problem({3, 1, 16, attention_window}, 100, random_);
    const auto causal = problem.run(*gpu_);
    problem.images = {{3, 40}, {53, 89}};
    const auto whole = problem.run(*gpu_);
    EXPECT_TRUE(all_near(whole, problem.run(*reference_), tolerance()));
    EXPECT_TRUE(same_bits(problem.run(*gpu_, 0, 50), whole));
    EXPECT_TRUE(same_bits(problem.rows(whole, 39, 53), problem.rows(causal, 39, 53)));
  }
}

TEST_P(AttentionTest, NothingOutOfReachIsRead) {
  for (const KvType type : kKvTypes) {
    Problem problem({2, 1, 32, {20}, type}, 75, random_);
    const auto expected = problem.run(*gpu_, 70);
    // Only the tokens within the attention window are ever written to the store.
    problem.blocks.resize(8, std::numeric_limits<BlockId>::max() / kBlockSize);
    std::fill_n(problem.blocks.begin(), 3, -1'000'000);
    const auto store = problem.make_store(*gpu_);
    problem.step(*gpu_, *store, {problem.span(51, 70)}, Problem::kStores);
    EXPECT_TRUE(same_bits(problem.step(*gpu_, *store, {problem.span(70, 75)}), expected));
  }
}

TEST_P(AttentionTest, WhatIsNotFiniteSpoilsExactlyTheRowsThatSeeIt) {
  for (const KvType type : kKvTypes) {
    Problem problem({2, 1, 16, {5}, type}, 40, random_);
    const auto clean = problem.run(*gpu_);
    problem.v[product(7, 16)] = NAN;
    problem.k[product(12, 16) + 3] = -INFINITY;
    problem.v[product(17, 16) + 15] = INFINITY;
    problem.q[product(22, 32)] = NAN;
    problem.q[product(22, 32) + 16] = INFINITY;
    const auto spoiled = problem.run(*gpu_);
    EXPECT_TRUE(same_bits(problem.rows(spoiled, 0, 7), problem.rows(clean, 0, 7)));
    EXPECT_THAT(std::vector(spoiled.begin() + 7 * 32, spoiled.begin() + 23 * 32), Each(IsNan()));
    EXPECT_TRUE(same_bits(problem.rows(spoiled, 23, 40), problem.rows(clean, 23, 40)));
  }
}

TEST_P(AttentionTest, AValueTooLargeForHalfPrecisionIsNotSilentlyClipped) {
  for (const KvType type : {KvType::kAuto, KvType::kInt8}) {
    Problem problem({1, 1, 8, {1}, type}, 2, random_);
    problem.v[0] = 65504;
    problem.v[8] = 1e6F;
    const auto out = problem.run(*gpu_);
    EXPECT_FLOAT_EQ(out[0], 65504);
    EXPECT_THAT(out[8],
                ::testing::NanSensitiveFloatEq(GetParam() == cuda::Path::kPlain ? 1e6F : NAN));
  }
}

TEST_P(AttentionTest, QueriesBeyondTheRangeOfHalfPrecisionLoseNothing) {
  const Problem usual({2, 1, 32}, 20, random_);
  const auto expected = usual.run(*gpu_);
  for (const float factor : {0x1p40F, 0x1p-40F}) {
    Problem scaled = usual;
    for (float& value : scaled.q) value *= factor;
    scaled.scale /= factor;
    EXPECT_TRUE(same_bits(scaled.run(*gpu_), expected));
  }
}

TEST_P(AttentionTest, AnEightBitCacheRoundsAsTheReferenceDoes) {
  // With a window of one token, the output is that token's value as the cache stores it. The values
  // are all numbers with five significant bits, so they cover every code, every tie and saturation.
  for (const KvType type : {KvType::kFp8E4M3, KvType::kFp8E5M2, KvType::kInt8}) {
    Problem problem({1, 1, 32, {1}, type}, 36, random_);
    problem.layout.value_scales = {1};
    for (int i = 0; i < 36 * 32; ++i) {
      const int mantissa = (i % 2 * 2 - 1) * (16 + i % 32 / 2);
      problem.v[i] = std::ldexp(static_cast<float>(mantissa), i / 32 - 24);
    }
    auto expected = problem.run(*reference_);
    if (GetParam() != cuda::Path::kPlain) {
      for (float& value : expected) value = f16_to_float(float_to_f16(value));
    }
    EXPECT_TRUE(all_near(problem.run(*gpu_), expected, 0)) << static_cast<int>(type);
  }
}

TEST_P(AttentionTest, ACopiedBlockGivesTheBitsOfItsOriginal) {
  for (const KvType type : kKvTypes) {
    Problem problem({2, 2, 24, {}, type}, 20, random_);
    problem.blocks = {0, 1, 2};
    const auto store = problem.make_store(*gpu_);
    EXPECT_EQ(store->size_bytes(), 3 * gpu_->kv_block_bytes(problem.layout));
    const auto expected = problem.step(*gpu_, *store, {problem.span(0, 20)});
    store->copy_block(0, 2);
    store->copy_block(1, 0);
    problem.blocks = {2, 0};
    EXPECT_TRUE(
        same_bits(problem.step(*gpu_, *store, {problem.span(0, 20)}, Problem::kAttends), expected));
  }
}

TEST_P(AttentionTest, WholeAttentionMatchesTheReferenceAtAnyAlignment) {
  const Problem problem({2, 1, 72}, 100, random_);
  const std::vector<TokenRange> groups = {{0, 1}, {1, 71}, {71, 100}};
  const auto run = [&](Backend& backend, int offset) {
    const Operand q(backend, 100, 144, problem.q);
    const Operand k(backend, 100, 72, problem.k);
    const Operand v(backend, 100, 72, problem.v);
    const Operand memory(backend, 1, 100 * 144 + offset);
    const Tensor out{memory.tensor().data + offset, 100, 144};
    backend.whole_attention({q.tensor(), k.tensor(), v.tensor(), out, 72, groups, problem.scale});
    return backend.read(out);
  };
  const auto aligned = run(*gpu_, 0);
  EXPECT_TRUE(all_near(aligned, run(*reference_, 0), tolerance()));
  EXPECT_TRUE(same_bits(run(*gpu_, 1), aligned));
}

TEST_P(AttentionTest, WholeAttentionHonoursAReachAndADistanceBiasInAnyBatch) {
  constexpr int kRows = 200;
  const Problem problem({4, 2, 16}, kRows, random_);
  std::vector<float> table(4 * 11);
  std::normal_distribution<float> normal;
  for (float& value : table) value = normal(random_);
  // The rows from `first` on, which is where a group begins.
  const auto run = [&](Backend& backend, int first, std::optional<int> reach, bool has_bias) {
    std::vector<TokenRange> groups;
    for (const auto& [begin, end] : {TokenRange{0, 1}, {1, 30}, {30, kRows}}) {
      if (begin >= first) groups.push_back({begin - first, end - first});
    }
    const Operand q(backend, kRows, 64, problem.q);
    const Operand k(backend, kRows, 32, problem.k);
    const Operand v(backend, kRows, 32, problem.v);
    const Operand bias(backend, 4, 11, table);
    const Operand out(backend, kRows - first, 64);
    backend.whole_attention({q.tensor().slice(first, kRows), k.tensor().slice(first, kRows),
                             v.tensor().slice(first, kRows), out.tensor(), 16, groups,
                             problem.scale, reach, has_bias ? bias.tensor() : Tensor()});
    return backend.read(out.tensor());
  };
  for (const auto& [reach, has_bias] :
       {std::pair<std::optional<int>, bool>{0, false}, {9, false}, {70, true}, {{}, true}}) {
    const auto all = run(*gpu_, 0, reach, has_bias);
    EXPECT_TRUE(all_near(all, run(*reference_, 0, reach, has_bias), tolerance()));
    EXPECT_TRUE(
        same_bits(run(*gpu_, 30, reach, has_bias), std::vector(all.begin() + 30 * 64, all.end())));
  }
}

TEST_P(AttentionTest, ALatentCacheMatchesTheReferenceAndKeepsItsBitsWhenKeysAreSplit) {
  for (const Heads& heads :
       {Heads{2, 1, 576, {40}, KvType::kAuto, 512}, Heads{2, 1, 544, {20}, KvType::kFp8E4M3, 496},
        Heads{3, 1, 48, {}, KvType::kAuto, 32}, Heads{2, 1, 13, {20}, KvType::kInt8, 9}}) {
    const Problem problem(heads, 514, random_);
    tuning().split_kv = false;
    const auto whole = problem.run(*gpu_, 511);
    EXPECT_TRUE(all_near(whole, problem.run(*reference_, 511), tolerance())) << heads;
    tuning().split_kv = true;
    EXPECT_TRUE(same_bits(problem.run(*gpu_, 511, 2), whole)) << heads;
  }
  // More heads than a thread block has rows.
  EXPECT_TRUE(matches_reference(Problem({40, 1, 576, {}, KvType::kAuto, 512}, 18, random_), 17));
}

TEST_P(AttentionTest, ALatentThatIsNotFiniteSpoilsOnlyTheRowsThatSeeIt) {
  for (const KvType type : {KvType::kAuto, KvType::kFp8E4M3}) {
    Problem problem({1, 1, 24, {}, type, 16}, 6, random_);
    const auto clean = problem.run(*gpu_);
    problem.k[product(4, 24)] = INFINITY;
    const auto spoiled = problem.run(*gpu_);
    EXPECT_TRUE(same_bits(problem.rows(spoiled, 0, 4), problem.rows(clean, 0, 4)));
    EXPECT_THAT(std::vector(spoiled.begin() + 4 * 16, spoiled.end()), Each(IsNan()));
  }
}

TEST_P(AttentionTest, AbsorbedLatentAttentionEqualsTheExpandedFormWithEveryAdapter) {
  for (const Form form : {Form::kBf16, Form::kInt4, Form::kFp8}) {
    const LatentProblem problem({2, 10, 20}, 64, 8, 5, form, random_, {32, form == Form::kInt4});
    const auto whole = problem.run(*gpu_, 5);
    EXPECT_LT(problem.error_of(whole), tolerance()) << name_of(form);
    EXPECT_TRUE(same_bits(problem.run(*gpu_, 4), whole)) << name_of(form);
  }
}

GRAFT_ON_PATHS(AttentionTest, cuda::Path::kPlain, cuda::Path::kMma);

}  // namespace
}  // namespace graft::test
