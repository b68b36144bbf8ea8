#include "backend/host/sampler.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "backend/sampling.h"
#include "support.h"

namespace graft::test {
namespace {

using ::testing::ElementsAre;
using Status = Sampled::Status;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// A row of logits and all that its SampleOp refers to.
struct Row {
  std::vector<float> logits;
  SamplingParams params;
  std::vector<TokenId> prompt;
  std::vector<TokenId> output;
  std::vector<TokenId> banned;
  std::vector<std::uint32_t> mask;
  SampleOp settings;

  [[nodiscard]] SampleOp op() const {
    SampleOp op = settings;
    op.params = op.known_token ? nullptr : &params;
    op.prompt = prompt;
    op.output = output;
    op.banned = banned;
    op.mask = mask;
    return op;
  }
};

std::vector<Sampled> sample(Backend& backend, std::span<const Row> rows) {
  std::vector<float> all;
  std::vector<SampleOp> ops;
  for (const Row& row : rows) {
    all.insert(all.end(), row.logits.begin(), row.logits.end());
    ops.push_back(row.op());
  }
  const Arena::Scope scope(backend.arena());
  const Tensor logits =
      backend.allocate(static_cast<int>(rows.size()), static_cast<int>(rows[0].logits.size()));
  backend.write(all, logits);
  return backend.sample(logits, ops)();
}

// The two backends' expf may differ by a few ulps, and so may their running sums of weights.
// Returns whether such an error could make the host draw `token`.
bool is_drawn_within_rounding(const Row& row, TokenId token) {
  const auto max = [](const float* x, int count) { return *std::max_element(x, x + count); };
  const auto exp_sum = [](const float* x, int count, float shift, float factor, float* out) {
    std::transform(x, x + count, out,
                   [=](float each) { return std::exp((each - shift) * factor); });
    return std::accumulate(out, out + count, 0.0);
  };
  Sampler sampler({max, exp_sum});
  const std::span<const float> weights = sampler.weights(row.logits, row.op());
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  const double past_start =
      uniform_of(row.op()) * total - std::accumulate(weights.begin(), weights.begin() + token, 0.0);
  const double slack = 0x1p-21 * total;
  return weights[token] > 0 && past_start > -slack && past_start < weights[token] + slack;
}

// Only the log of the softmax total differs, by a few ulps of a value below 16. The logprob is then
// rounded once more.
void expect_logprobs_near(std::span<const float> actual, std::span<const float> expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (std::size_t i = 0; i < actual.size(); ++i) {
    const double tolerance = std::isinf(expected[i]) ? 0 : 4e-6 + 0x1p-23 * std::abs(expected[i]);
    ASSERT_TRUE(all_near(actual.subspan(i, 1), expected.subspan(i, 1), tolerance)) << "entry " << i;
  }
}

class SamplerTest : public CudaTest {
 protected:
  int below(int bound) { return static_cast<int>(random_() % bound); }
  bool one_in(int count) { return below(count) == 0; }
  template <class T>
  T any_of(std::initializer_list<T> values) {
    return values.begin()[below(static_cast<int>(values.size()))];
  }

  std::vector<TokenId> random_ids(int count, int bound) {
    std::vector<TokenId> ids(count);
    for (TokenId& id : ids) id = below(bound);
    return ids;
  }

  Row plain_row(int vocab_size, float spread) {
    Row row{random_floats(vocab_size, random_)};
    for (float& logit : row.logits) logit *= spread;
    row.settings.seed = random_();
    return row;
  }

  void adjust_at_random(Row& row) {
    const auto vocab_size = static_cast<int>(row.logits.size());
    // With few distinct ids, the token lists below often overlap.
    const int bound = std::min(vocab_size, any_of({4, 50, vocab_size}));
    SamplingParams& params = row.params;
    row.prompt = random_ids(1 + below(80), bound);
    row.output = random_ids(any_of({0, 1, 2, 70}), bound);
    if (one_in(4)) params.repetition_penalty = any_of({0.5F, 1.3F, 1e38F, 1e-38F});
    if (one_in(4)) params.frequency_penalty = any_of({-0.5F, 0.25F, 2.0F});
    if (one_in(4)) params.presence_penalty = any_of({-2.0F, 0.75F});
    if (one_in(6)) params.allowed_token_ids = random_ids(any_of({1, 3, 90}), vocab_size);
    if (one_in(6)) row.banned = {-1, below(bound), below(bound), vocab_size};
    if (one_in(4)) {
      for (const TokenId id : random_ids(40, bound)) params.logit_bias[id] = any_of({-9.F, 4.5F});
    }
    for (int i = one_in(4) ? 6 : 0; i > 0; --i) {
      params.bad_words.push_back(random_ids(1 + below(3), bound));
    }
    if (one_in(5)) row.mask.resize(std::max(1, ceil_div(vocab_size, 32) + any_of({-1, 0, 1})));
    for (std::uint32_t& word : row.mask) word = static_cast<std::uint32_t>(random_());
  }

  Row random_row(int vocab_size) {
    Row row = plain_row(vocab_size, any_of({0.5F, 4.0F, 12.0F}));
    const bool has_ties = one_in(2);  // among them zeros of both signs
    for (float& logit : row.logits) logit = has_ties ? std::round(logit * 2) / 2 : logit;
    if (one_in(4)) row.logits[below(vocab_size)] = -kInfinity;
    adjust_at_random(row);
    SamplingParams& params = row.params;
    params.temperature = any_of({0.0F, 5e-6F, 1e-3F, 0.7F, 1.0F, 1.0F, 2.5F, 1e30F});
    params.top_k = any_of({-1, 0, 0, 1, 5, vocab_size / 2, vocab_size - 1, vocab_size});
    params.top_p = any_of({1.0F, 1.0F, 1e-30F, 0.5F, 0.9F, 0.99F});
    params.min_p = any_of({0.0F, 0.0F, 0.0F, 0.05F, 1.0F});
    row.settings.choice_index = below(3);
    params.logprob_token_ids = random_ids(any_of({0, 2, 40}), vocab_size);
    if (!one_in(4)) row.settings.num_top_logprobs = any_of({0, 1, 2, 5, 20, 47});
    row.settings.logprobs_mode = {one_in(2), one_in(2)};
    if (one_in(8)) row.settings.known_token = below(vocab_size);
    return row;
  }

  std::vector<Sampled> expect_as_on_host(const std::vector<Row>& rows) {
    const std::vector<Sampled> expected = sample(*reference_, rows);
    std::vector<Sampled> actual = sample(*gpu_, rows);
    for (std::size_t i = 0; i < rows.size(); ++i) {
      SCOPED_TRACE(testing::Message() << "row " << i << " of width " << rows[i].logits.size());
      const TokenLogprobs& token = actual[i].token;
      const TokenLogprobs& wanted = expected[i].token;
      EXPECT_EQ(actual[i].status, expected[i].status);
      if (token.token_id == wanted.token_id) {
        EXPECT_EQ(token.rank, wanted.rank);
        expect_logprobs_near({&token.logprob, 1}, {&wanted.logprob, 1});
      } else {
        EXPECT_TRUE(!rows[i].settings.known_token && !is_greedy(rows[i].params) &&
                    is_drawn_within_rounding(rows[i], token.token_id))
            << token.token_id << " against " << wanted.token_id;
      }
      EXPECT_EQ(token.top_token_ids, wanted.top_token_ids);
      expect_logprobs_near(token.top_logprobs, wanted.top_logprobs);
      expect_logprobs_near(token.chosen_logprobs, wanted.chosen_logprobs);
    }
    return actual;
  }
};

TEST_P(SamplerTest, RandomRequestsGiveWhatTheHostGives) {
  for (const auto& [vocab_size, count] :
       {std::pair{1, 30}, {2, 30}, {7, 150}, {64, 250}, {333, 150}, {1030, 60}, {2500, 30}}) {
    std::vector<Row> rows(count);
    for (Row& row : rows) row = random_row(vocab_size);
    expect_as_on_host(rows);
  }
}

TEST_P(SamplerTest, RealVocabulariesGiveWhatTheHostGives) {
  for (const int vocab_size : {50'257, 262'144}) {
    std::vector rows(3, plain_row(vocab_size, 8));
    rows[0].params.temperature = 0;
    rows[0].logits.back() = rows[0].logits[vocab_size - 20'000] = 9;
    rows[1].params.top_p = 0.9F;
    rows[2].params.top_k = 50;
    rows[2].settings.num_top_logprobs = 20;
    EXPECT_EQ(expect_as_on_host(rows)[0].token.token_id, vocab_size - 20'000);
  }
}

TEST_P(SamplerTest, TheWholeVocabularyComesInOrderWithTiesById) {
  for (const int vocab_size : {33, 256, 1500}) {
    std::vector rows(3, plain_row(vocab_size, 6));
    for (float& logit : rows[1].logits) logit = std::round(logit);
    rows[2].params.top_k = 3;
    rows[2].settings.logprobs_mode.is_processed = true;
    rows[0].settings.num_top_logprobs = vocab_size + 1;
    rows[1].settings.num_top_logprobs = vocab_size - 1;
    rows[2].settings.num_top_logprobs = vocab_size;
    expect_as_on_host(rows);
  }
}

TEST_P(SamplerTest, TopPCutsEqualTokensByIdAndTopKKeepsThemAll) {
  Row row{{1, 1, -kInfinity, 1, 1}};
  row.settings = {.num_top_logprobs = 0, .logprobs_mode = {true, true}};
  row.params.logprob_token_ids = {0, 1, 3, 4};
  std::vector rows(2, row);
  rows[0].params.top_p = 0.5F;
  rows[1].params.top_k = 2;
  const std::vector<Sampled> results = expect_as_on_host(rows);
  EXPECT_THAT(results[0].token.chosen_logprobs, ElementsAre(1, 1, -kInfinity, -kInfinity));
  EXPECT_THAT(results[1].token.chosen_logprobs, ElementsAre(1, 1, 1, 1));
}

TEST_P(SamplerTest, ARowThatCannotBeSampledFailsAlone) {
  std::vector rows(7, plain_row(700, 3));
  for (Row& row : rows) row.settings.num_top_logprobs = 2;
  rows[0].logits[699] = kNan;
  rows[1].logits[0] = -kNan;
  rows[1].settings.known_token = 5;
  rows[2].logits[300] = kInfinity;
  rows[3].logits.assign(700, -kInfinity);
  rows[4].mask = {0};
  rows[5].params.allowed_token_ids = rows[5].banned = {8};
  std::vector<Status> statuses;
  for (const Sampled& result : expect_as_on_host(rows)) statuses.push_back(result.status);
  EXPECT_THAT(statuses, ElementsAre(Status::kNotFinite, Status::kNotFinite, Status::kNotFinite,
                                    Status::kNotFinite, Status::kNothingAllowed,
                                    Status::kNothingAllowed, Status::kOk));
}

TEST_P(SamplerTest, PenaltiesAndBadWordsSeeATokenInASlot) {
  std::vector first(2, Row{{0, 1, 5, 2}, {.temperature = 0}});
  first[0].settings.token_slot = kNumTokenSlots - 1;
  first[1].settings.token_slot = 1;
  expect_as_on_host(first);
  first[1].logits[0] = kNan;  // which leaves 0 in its slot
  expect_as_on_host(first);

  Row row{{4, 1, 5, 2}, {.temperature = 0, .logprob_token_ids = {0, 1, 2, 3}}};
  row.settings = {.num_top_logprobs = 0, .logprobs_mode = {true, true}};
  row.output = {2, 1, token_in_slot(kNumTokenSlots - 1)};
  std::vector rows(3, row);
  rows[0].params.frequency_penalty = 1;
  rows[1].params.bad_words = {{1, 2, 3}, {2, 2, 0}, {1, 1}};
  rows[2].params.repetition_penalty = 2;
  rows[2].output = {token_in_slot(1)};
  const std::vector<Sampled> results = expect_as_on_host(rows);
  EXPECT_THAT(results[0].token.chosen_logprobs, ElementsAre(4, 0, 3, 2));
  EXPECT_THAT(results[1].token.chosen_logprobs, ElementsAre(4, 1, 5, -kInfinity));
  EXPECT_THAT(results[2].token.chosen_logprobs, ElementsAre(2, 1, 5, 2));
}

TEST_P(SamplerTest, ARowGivesTheSameBitsAloneAndStepsOfOneShapeShareAGraph) {
  std::vector<Row> rows(24);
  for (Row& row : rows) row = random_row(601);  // so that rows are aligned in every way
  const std::vector<Sampled> together = sample(*gpu_, rows);
  for (std::size_t i = 0; i < rows.size(); ++i) {
    EXPECT_EQ(sample(*gpu_, std::span(rows).subspan(i, 1))[0].token, together[i].token) << i;
  }
  EXPECT_EQ(gpu_->stream().num_replays(), rows.size() - 1);
}

TEST_P(SamplerTest, TheLogitsStayAsTheyAre) {
  Row row = plain_row(100, 3);
  row.params.logit_bias = {{3, 1.0F}};
  row.mask = {0xFF};
  const Operand logits(*gpu_, 1, 100, row.logits);
  EXPECT_LT(gpu_->sample(logits.tensor(), std::array{row.op()})()[0].token.token_id, 8);
  EXPECT_THAT(gpu_->sample(logits.tensor().slice(0, 0), {})(), testing::IsEmpty());
  EXPECT_TRUE(same_bits(logits.read(), row.logits));
}

GRAFT_ON_PATHS(SamplerTest, cuda::Path::kPlain);

}  // namespace
}  // namespace graft::test
