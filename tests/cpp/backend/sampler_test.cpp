#include "backend/host/sampler.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>

#include "checkpoint/config.h"
#include "support/backends.h"
#include "support/files.h"

namespace graft::test {
namespace {

using ::testing::ElementsAre;

class SamplerTest : public KernelTest {
 protected:
  std::vector<double> probabilities(const std::vector<float>& logits) {
    const auto weights = sampler_.weights(logits, op_);
    std::vector<double> shares(weights.begin(), weights.end());
    const double total = std::accumulate(shares.begin(), shares.end(), 0.0);
    for (double& share : shares) share /= total;
    return shares;
  }

  TokenId draw(const std::vector<float>& logits) {
    return sampler_.sample(logits, op_).token.token_id;
  }

  Sampler sampler_{{GetParam()->max, GetParam()->exp_sum}};
  SamplingParams params_;
  SampleOp op_{.params = &params_};
};

TEST_P(SamplerTest, FiltersAndPenaltyMatchTransformers) {
  const Config file = Config::read(fixture("sampling.json"));
  const auto logits = file.json()["logits"].get<std::vector<float>>();
  const auto prompt = file.require<std::vector<int>>("prompt");
  const auto output = file.require<std::vector<int>>("output");
  op_.prompt = prompt;
  op_.output = output;
  ASSERT_FALSE(file.json()["cases"].empty());
  for (const Json& entry : file.json()["cases"]) {
    const Json& given = entry["params"];
    params_ = {.temperature = given.value("temperature", 1.0F),
               .top_k = given.value("top_k", 0),
               .top_p = given.value("top_p", 1.0F),
               .min_p = given.value("min_p", 0.0F),
               .repetition_penalty = given.value("repetition_penalty", 1.0F)};
    EXPECT_THAT(probabilities(logits),
                ::testing::Pointwise(::testing::DoubleNear(1e-6),
                                     entry["probs"].get<std::vector<double>>()))
        << given.dump();
  }
}

TEST_P(SamplerTest, FrequencyAndPresenceCountTheOutputAlone) {
  const std::vector<TokenId> prompt = {0, 0};
  const std::vector<TokenId> output = {1, 2, 1};
  op_.prompt = prompt;
  op_.output = output;
  params_ = {.frequency_penalty = 0.5F, .presence_penalty = 0.25F, .logit_bias = {{3, 1.0F}}};
  const auto shares = probabilities({0, 0, 0, 0});
  EXPECT_NEAR(std::log(shares[1] / shares[0]), -1.25, 1e-6);
  EXPECT_NEAR(std::log(shares[2] / shares[0]), -0.75, 1e-6);
  EXPECT_NEAR(std::log(shares[3] / shares[0]), 1.0, 1e-6);
}

TEST_P(SamplerTest, DrawsFollowTheDistribution) {
  const std::vector<float> logits = {std::log(0.5F), -INFINITY, std::log(0.2F), std::log(0.3F)};
  constexpr int kDraws = 10000;
  std::array<int, 4> counts{};
  for (op_.seed = 0; op_.seed < kDraws; ++op_.seed) ++counts.at(draw(logits));
  for (std::size_t id = 0; id < counts.size(); ++id) {
    const double p = std::exp(logits[id]);
    EXPECT_NEAR(counts.at(id), kDraws * p, 4 * std::sqrt(kDraws * p * (1 - p))) << id;
  }
}

TEST_P(SamplerTest, ADrawDependsOnSeedChoiceAndPositionAlone) {
  const std::vector<float> flat(50000);
  const TokenId first = draw(flat);
  op_.seed = 1;
  EXPECT_NE(draw(flat), first);
  op_.seed = 0;
  op_.choice_index = 1;
  EXPECT_NE(draw(flat), first);
  op_.choice_index = 0;
  op_.output = {&first, 1};
  EXPECT_NE(draw(flat), first);
  op_.output = {};
  EXPECT_EQ(draw(flat), first);
}

TEST_P(SamplerTest, LogprobsAreTheModelsOwnWhateverIsFiltered) {
  params_ = {.top_k = 1, .logit_bias = {{0, 100.0F}}};
  op_.num_top_logprobs = 9;
  const TokenLogprobs token = sampler_.sample(std::vector<float>{0, 2, 2, -INFINITY}, op_).token;
  const auto log_total = static_cast<float>(std::log(1 + 2 * std::exp(2.0)));
  EXPECT_EQ(token.token_id, 0);
  EXPECT_EQ(token.rank, 3);
  EXPECT_NEAR(token.logprob, -log_total, 1e-6);
  EXPECT_THAT(token.top_token_ids, ElementsAre(1, 2, 0, 3));
  EXPECT_NEAR(token.top_logprobs[0], 2 - log_total, 1e-6);
  EXPECT_EQ(token.top_logprobs[2], token.logprob);
  EXPECT_EQ(token.top_logprobs[3], -INFINITY);
}

TEST_P(SamplerTest, EachModeScoresAtItsOwnStepAndAllAfterTheMask) {
  const std::vector<float> logits = {9, 3, 2, 1, 0};
  const std::vector<std::uint32_t> all_but_first = {0b11110};
  params_ = {.temperature = 0.5F,
             .top_k = 2,
             .logit_bias = {{3, 3.0F}},
             .logprob_token_ids = {3, 1, 2, 0}};
  op_.mask = all_but_first;
  op_.num_top_logprobs = 1;
  const auto expect = [&](LogprobsMode mode, std::vector<float> values, double total, int best) {
    op_.logprobs_mode = mode;
    const TokenLogprobs token = sampler_.sample(logits, op_).token;
    for (float& value : values) value -= static_cast<float>(std::log(total));
    EXPECT_THAT(token.chosen_logprobs, ::testing::Pointwise(::testing::FloatNear(1e-6F), values));
    EXPECT_THAT(token.top_token_ids, ElementsAre(best));
  };
  const float never = -INFINITY;
  expect({false, true}, {1, 3, 2, never}, 1, 1);
  expect({false, false}, {1, 3, 2, never}, std::exp(3) + std::exp(2) + std::exp(1) + 1, 1);
  expect({true, true}, {8, 6, never, never}, 1, 3);
  expect({true, false}, {8, 6, never, never}, std::exp(8) + std::exp(6), 3);
  params_.top_p = 0.5F;
  expect({true, true}, {8, never, never, never}, 1, 3);
  params_.temperature = 0;
  expect({true, true}, {4, 3, 2, never}, 1, 3);
  // A token whose probability underflows a float is not reported as filtered out.
  params_ = {.temperature = 1.0F / 64, .logprob_token_ids = {4}};
  expect({true, false}, {-192}, 1, 1);
}

TEST_P(SamplerTest, AMaskAllowsItsBitsAndNothingBeyondThem) {
  std::vector<float> rising(70);
  std::iota(rising.begin(), rising.end(), 0.0F);
  params_.temperature = 0;
  using Words = std::vector<std::uint32_t>;
  for (const auto& [words, best] : {std::pair(Words{1U << 31}, 31), std::pair(Words{1, 2}, 33),
                                    std::pair(Words{0, 0, ~0U, ~0U}, 69)}) {
    op_.mask = words;
    EXPECT_EQ(draw(rising), best);
  }
  const Words none = {0};
  op_.mask = none;
  EXPECT_EQ(sampler_.sample(rising, op_).status, Sampled::Status::kNothingAllowed);
}

TEST_P(SamplerTest, ABadWordIsBannedOnlyWhereTheOutputWouldCompleteIt) {
  const std::vector<float> logits = {0, 1, 2, 3};
  const std::vector<TokenId> tokens = {0, 1, 0};
  params_ = {.temperature = 0, .logit_bias = {{3, 100.0F}}, .bad_words = {{3}, {0, 1, 2}}};
  op_.prompt = std::span(tokens).first(2);
  for (const int length : {0, 1, 2, 3}) {
    op_.output = std::span(tokens).first(length);
    EXPECT_EQ(draw(logits), length == 2 ? 1 : 2) << length;
  }
}

TEST_P(SamplerTest, AskingForMoreLogprobsChangesNone) {
  const auto logits = random_floats(1000, random_);
  op_.num_top_logprobs = 3;
  const TokenLogprobs few = sampler_.sample(logits, op_).token;
  op_.num_top_logprobs = 500;
  TokenLogprobs many = sampler_.sample(logits, op_).token;
  EXPECT_TRUE(std::ranges::is_sorted(many.top_logprobs, std::greater<>()));
  many.top_token_ids.resize(3);
  many.top_logprobs.resize(3);
  EXPECT_EQ(many, few);
}

TEST_P(SamplerTest, ExtremeSettingsStillGiveAPossibleToken) {
  const std::vector<float> logits = {-3, 5, 4, -INFINITY};
  const std::vector<TokenId> seen = {0, 1};
  op_.prompt = seen;
  for (const SamplingParams& params :
       {SamplingParams{.temperature = 0}, SamplingParams{.temperature = 1e-4F},
        SamplingParams{.top_p = 1e-30F}, SamplingParams{.min_p = 1},
        SamplingParams{.repetition_penalty = 1e-40F}}) {
    params_ = params;
    EXPECT_EQ(draw(logits), 1);
  }
  params_ = {.temperature = 3e38F};
  EXPECT_LT(draw(logits), 3);
}

TEST_P(SamplerTest, ReportsLogitsThatAreNotFiniteAndAnEmptyChoice) {
  for (const float bad : {NAN, INFINITY}) {
    EXPECT_EQ(sampler_.sample(std::vector<float>{1, bad}, op_).status, Sampled::Status::kNotFinite);
  }
  params_.allowed_token_ids = {1};
  EXPECT_EQ(draw({9, 0}), 1);
  op_.banned = params_.allowed_token_ids;
  EXPECT_EQ(sampler_.sample(std::vector<float>{9, 0}, op_).status,
            Sampled::Status::kNothingAllowed);
}

GRAFT_ON_EVERY_INSTRUCTION_SET(SamplerTest);

}  // namespace
}  // namespace graft::test
