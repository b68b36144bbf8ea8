#include <cmath>
#include <numeric>

#include "support/backends.h"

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
    Matrix out(q.rows, q.cols);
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

GRAFT_ON_EVERY_INSTRUCTION_SET(AttentionTest);

}  // namespace
}  // namespace graft::test
