#include <cmath>
#include <numeric>

#include "support/backends.h"
#include "support/latent_problem.h"

namespace graft::test {
namespace {

constexpr std::array kKvTypes = {KvType::kAuto, KvType::kFp8E4M3, KvType::kFp8E5M2, KvType::kInt8};

struct Heads {
  int num_heads;
  int num_kv_heads;
  int head_dim;
  AttentionWindow attention_window;
};

const std::vector<Heads> kShapes = {
    {4, 1, 64, {}}, {2, 2, 20, {.chunk = 45}}, {7, 1, 16, {37}}, {2, 1, 80, {1}}};

// One sequence, whose keys and values F16 holds exactly, in scattered blocks.
struct Problem {
  Problem(const Heads& shape, KvType type, int num_tokens, Random& random)
      : heads(shape),
        layout{shape.num_kv_heads,
               shape.head_dim,
               type,
               {0.25F},
               random_floats(shape.num_kv_heads, random)},
        q(num_tokens, shape.num_heads * shape.head_dim, random),
        k(num_tokens, shape.num_kv_heads * shape.head_dim, random),
        v(num_tokens, k.cols, random),
        blocks(ceil_div(num_tokens, kBlockSize)) {
    for (float& scale : layout.value_scales) scale = std::abs(scale) + 0.1F;
    for (Matrix* matrix : {&k, &v}) {
      for (float& value : matrix->values) value = f16_to_float(float_to_f16(value));
    }
    std::iota(blocks.begin(), blocks.end(), 0);
    std::ranges::shuffle(blocks, random);
  }

  std::unique_ptr<KvStore> make_store(const Backend& backend) const {
    return backend.make_kv_store(layout, static_cast<int>(blocks.size()));
  }

  Matrix run(Backend& backend, KvStore& store, int chunk_tokens, int first = 0) {
    Matrix out(q.rows, heads.num_heads * layout.value_dim());
    for (int begin = first; begin < q.rows; begin += chunk_tokens) {
      const int end = std::min(q.rows, begin + chunk_tokens);
      const std::array sequences = {SequenceSpan{0, end - begin, begin, blocks, images}};
      backend.attention(
          {q.tensor().slice(begin, end), k.tensor().slice(begin, end), v.tensor().slice(begin, end),
           out.tensor().slice(begin, end), sequences, 0.9F, heads.attention_window, true, score_cap,
           sinks.rows > 0 ? sinks.tensor().slice(begin, end) : Tensor()},
          store);
    }
    return out;
  }

  Matrix run(Backend& backend, int chunk_tokens) {
    return run(backend, *make_store(backend), chunk_tokens);
  }

  Heads heads;
  KvLayout layout;
  Matrix q, k, v;
  std::vector<BlockId> blocks;
  std::vector<TokenRange> images;
  std::optional<float> score_cap;
  Matrix sinks{0, 0};
};

float largest_difference(const Matrix& a, const Matrix& b) {
  float largest = 0;
  for (std::size_t i = 0; i < a.values.size(); ++i) {
    const float difference = std::abs(a.values[i] - b.values[i]);
    if (!(difference <= largest)) largest = std::isnan(difference) ? INFINITY : difference;
  }
  return largest;
}

using AttentionTest = KernelTest;

TEST_P(AttentionTest, MatchesTheReferenceWithEveryCacheType) {
  for (const KvType type : kKvTypes) {
    for (const Heads& heads : kShapes) {
      Problem problem(heads, type, 150, random_);
      EXPECT_LT(largest_difference(problem.run(*tuned_, 150), problem.run(*reference_, 150)), 1e-5)
          << "type " << static_cast<int>(type) << ", head size " << heads.head_dim;
    }
  }
}

TEST_P(AttentionTest, GivesTheSameBitsHoweverASequenceIsCut) {
  for (const KvType type : kKvTypes) {
    for (const Heads& heads : kShapes) {
      Problem problem(heads, type, type == KvType::kAuto ? 270 : 140, random_);
      Matrix whole = problem.run(*tuned_, problem.q.rows);
      for (const int chunk_tokens : {1, 29}) {
        EXPECT_TRUE(same_bits(problem.run(*tuned_alone_, chunk_tokens).tensor(), whole.tensor()))
            << "type " << static_cast<int>(type) << ", head size " << heads.head_dim
            << ", chunks of " << chunk_tokens;
      }
    }
  }
}

TEST_P(AttentionTest, GivesTheSameBitsWhenThreadsShareOneHeadsKeys) {
  constexpr int kDepth = 890;
  for (const KvType type : {KvType::kAuto, KvType::kInt8}) {
    for (const AttentionWindow attention_window :
         {AttentionWindow{}, AttentionWindow{.window = 636}, AttentionWindow{.chunk = 893}}) {
      Problem problem({2, 1, 20, attention_window}, type, kDepth + 8, random_);
      const auto store = problem.make_store(*tuned_);
      // First cache the keys, with no queries. The tokens that follow cross a KV block boundary, a
      // key span boundary and the attention window's edge.
      const std::array before = {SequenceSpan{0, kDepth, 0, problem.blocks}};
      tuned_->attention({problem.q.tensor().slice(0, 0),
                         problem.k.tensor().slice(0, kDepth),
                         problem.v.tensor().slice(0, kDepth),
                         {},
                         before},
                        *store);
      for (const int chunk_tokens : {1, 8}) {
        Matrix shared = problem.run(*tuned_, *store, chunk_tokens, kDepth);
        EXPECT_TRUE(
            same_bits(shared.tensor(), problem.run(*tuned_alone_, *store, 8, kDepth).tensor()));
      }
    }
  }
}

TEST_P(AttentionTest, ScoresAreCappedAfterScalingAndASinkOnlyJoinsTheDenominator) {
  Problem problem({1, 1, 1, {}}, KvType::kAuto, 2, random_);
  problem.q.values = {1, 2};
  problem.k.values = {4, -1};
  problem.v.values = {1, -3};
  problem.score_cap = 3.0F;
  problem.sinks = Matrix(2, 1);
  problem.sinks.values = {200, 4};
  const auto weight = [](double dot) { return std::exp(3 * std::tanh(0.9 * dot / 3)); };
  for (Backend* backend : {reference_.get(), tuned_.get()}) {
    Matrix out = problem.run(*backend, 2);
    EXPECT_NEAR(out.at(0, 0), 0, 1e-6);
    EXPECT_NEAR(out.at(1, 0), (weight(8) - 3 * weight(-2)) / (weight(8) + weight(-2) + std::exp(4)),
                1e-6);
  }
}

TEST_P(AttentionTest, CapsAndSinksMatchTheReferenceAndKeepTheirBitsInAnyCut) {
  for (const KvType type : {KvType::kAuto, KvType::kFp8E4M3}) {
    // The last token sees enough spans for threads to share them.
    Problem problem({4, 2, 20, {}}, type, 390, random_);
    problem.score_cap = 1.5F;
    problem.sinks = Matrix(390, 4, random_);
    for (float& sink : problem.sinks.values) sink *= 8;
    Matrix whole = problem.run(*tuned_alone_, 390);
    EXPECT_LT(largest_difference(whole, problem.run(*reference_, 390)), 1e-5);
    EXPECT_TRUE(same_bits(problem.run(*tuned_, 97).tensor(), whole.tensor()));
  }
}

TEST_P(AttentionTest, TheTokensOfAnImageSeeEachOtherWhereverTheStepsAroundItEnd) {
  for (const Heads& heads : kShapes) {
    Problem problem(heads, KvType::kAuto, 150, random_);
    Matrix causal = problem.run(*tuned_, 150);
    problem.images = {{3, 40}, {103, 139}};
    Matrix whole = problem.run(*tuned_, 150);
    EXPECT_LT(largest_difference(whole, problem.run(*reference_, 150)), 1e-5);
    EXPECT_TRUE(same_bits(problem.run(*tuned_alone_, 50).tensor(), whole.tensor()));
    EXPECT_NE(whole.at(3, 0), causal.at(3, 0));
    EXPECT_TRUE(same_bits(whole.tensor().slice(39, 103), causal.tensor().slice(39, 103)));
  }
}

TEST_P(AttentionTest, WhatABlockHeldBeforeDoesNotShow) {
  for (const KvType type : kKvTypes) {
    Problem problem(kShapes[0], type, 32, random_);
    Problem poison = problem;
    std::ranges::fill(poison.k.values, NAN);
    std::ranges::fill(poison.v.values, NAN);
    const auto store = problem.make_store(*tuned_);
    EXPECT_TRUE(std::isnan(poison.run(*tuned_, *store, 32).at(31, 0)));
    EXPECT_TRUE(
        same_bits(problem.run(*tuned_, *store, 3).tensor(), problem.run(*tuned_, 32).tensor()));
  }
}

TEST_P(AttentionTest, AValueTooLargeForTheCacheIsNotSilentlyClipped) {
  Problem problem(kShapes[0], KvType::kAuto, 4, random_);
  problem.v.at(0, 0) = 1e6F;
  EXPECT_FALSE(std::isfinite(problem.run(*tuned_, 4).at(3, 0)));
}

TEST_P(AttentionTest, AnEightBitCacheErrsByAtMostHalfAStep) {
  // With a window of one token, the output is that token's value as the cache has it.
  for (const auto& [type, half_step] :
       {std::pair(KvType::kFp8E4M3, 0x1p-4F), std::pair(KvType::kFp8E5M2, 0x1p-3F),
        std::pair(KvType::kInt8, 0.5F / 127)}) {
    Problem problem({2, 2, 32, {1}}, type, 20, random_);
    const float error = largest_difference(problem.run(*tuned_, 20), problem.v);
    EXPECT_LE(error, half_step);
    EXPECT_GT(error, half_step / 8);
  }
}

TEST_P(AttentionTest, ALatentCacheReadsItsValuesFromItsKeys) {
  for (const KvType type : kKvTypes) {
    Problem ordinary({2, 1, 29, {}}, type, 140, random_);
    ordinary.v = ordinary.k;
    ordinary.layout.value_scales = ordinary.layout.key_scales;
    Matrix wide = ordinary.run(*tuned_, 140);
    Matrix expected(140, 2 * 21);
    tuned_->copy_columns(wide.tensor().split_rows(29), 0, expected.tensor().split_rows(21));

    Problem latent = ordinary;
    latent.layout.latent_dim = 21;
    std::ranges::fill(latent.v.values, NAN);
    EXPECT_TRUE(same_bits(latent.run(*tuned_, 37).tensor(), expected.tensor()));
    EXPECT_LT(largest_difference(latent.run(*reference_, 140), expected), 1e-5);
  }
  EXPECT_EQ(tuned_->kv_block_bytes({.num_kv_heads = 1, .head_dim = 576, .latent_dim = 512}),
            kBlockSize * 576 * 2);
}

TEST_P(AttentionTest, ThreadsShareALargeGroupOfHeadsAndItsKeys) {
  Problem problem({66, 1, 12, {}}, KvType::kAuto, 390, random_);
  problem.layout.latent_dim = 8;
  problem.sinks = Matrix(390, 66, random_);
  const auto last_tokens = [&](Backend& backend) {
    const auto store = problem.make_store(backend);
    const std::array before = {SequenceSpan{0, 387, 0, problem.blocks}};
    backend.attention({.k = problem.k.tensor().slice(0, 387), .sequences = before}, *store);
    return problem.run(backend, *store, 3, 387);
  };
  Matrix shared = last_tokens(*tuned_);
  EXPECT_LT(largest_difference(shared, last_tokens(*reference_)), 1e-5);
  EXPECT_TRUE(same_bits(shared.tensor(), last_tokens(*tuned_alone_).tensor()));
}

TEST_P(AttentionTest, AbsorbedLatentAttentionEqualsTheExpandedFormWithEveryWeightAndAdapter) {
  for (const Form form : kAllForms) {
    const LatentProblem problem({3, 10, 20}, 48, 6, 18, form, random_, {16, form == Form::kInt4});
    EXPECT_LT(problem.error_of(problem.run(*reference_, 18)), 1e-5) << name_of(form);
    // Rounding to 8 bits moves an operand by 2^-8 of its block's largest value, at most.
    const std::vector<float> whole = problem.run(*tuned_, 18);
    EXPECT_LT(problem.error_of(whole), 4 * 0x1p-8) << name_of(form);
    EXPECT_EQ(problem.run(*tuned_alone_, form == Form::kInt4 ? 1 : 7), whole) << name_of(form);
  }
}

GRAFT_ON_EVERY_INSTRUCTION_SET(AttentionTest);

}  // namespace
}  // namespace graft::test
