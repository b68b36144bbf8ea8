#include <algorithm>

#include "engine/overlap/rig.h"

namespace graft::test {
namespace {

// With few tokens to choose from, the rules that depend on the latest token come into play often.
void add_rules(Job& job) {
  SamplingParams& sampling = job.request.sampling;
  job.request.is_constrained = *between(0, 9) == 0;
  if (*between(0, 3) == 0) return;
  sampling.allowed_token_ids = {5, 12, 19, 26, 33, 40};
  sampling.temperature = 3;
  sampling.seed = *between(0, 99);
  sampling.frequency_penalty = 0.1F * static_cast<float>(*between(0, 2));
  if (*between(0, 1) == 0) sampling.bad_words = {{5, 12}, {19, 26}, {26, 5, 26}};
  if (*between(0, 2) == 0) return;
  sampling.stop_token_ids = {33};
  sampling.min_tokens = *between(0, sampling.max_tokens);
}

bool is_start_of(const Output& part, const Output& whole) {
  const auto starts = [](const auto& start, const auto& all) {
    return std::ranges::mismatch(start, all).in1 == start.end();
  };
  return starts(part.token_ids, whole.token_ids) && starts(part.logprobs, whole.logprobs);
}

// Counts the situations that the random cases hit, so that the test fails if coverage is lost.
struct Reached {
  int num_stops = 0;
  int num_aborts = 0;
  int num_cached_tokens = 0;
  int num_tokens_from_slots = 0;
  std::uint64_t num_drafts = 0;
};

class OverlappedAnswers : public ::testing::TestWithParam<Scene> {};

TEST_P(OverlappedAnswers, EqualThoseOfASynchronousEngineWithNoCache) {
  EngineOptions options = options_for(GetParam().model);
  options.max_model_len = kMaxLength;
  options.enable_prefix_caching = false;
  Rig cold(options, false);
  Reached reached;
  int num_cases = 0;
  check_property(12, [&] {
    std::vector<Job> jobs(7);
    for (Job& job : jobs) {
      job = any_job(GetParam(), cold.engine().info().image_tokens.has_value());
      add_rules(job);
    }
    EngineOptions loaded = any_load_settings(options);
    // Steps with draft tokens never overlap, so most cases run without speculation.
    loaded.speculative_config = ++num_cases % 4 == 0 ? kLookup : "";
    if (num_cases % 3 == 0) loaded.kv_cache_memory_bytes.reset();
    std::map<int, RequestId> aborts;  // by submission
    for (int i = 0; i < 4; ++i) aborts[*between(1, 80)] = *between(1, 7);
    Rig rig(loaded);
    rig.device.on_submit = [&](int submission) {
      if (aborts.contains(submission)) rig.engine().abort(aborts.at(submission));
    };

    for (int turn = 0; turn < 2; ++turn) {
      const std::vector<Output> outputs = rig.run(jobs);
      for (std::size_t i = 0; i < jobs.size(); ++i) {
        const Output expected = cold.run({jobs[i]}).front();
        const bool is_aborted = outputs[i].finish_reason == FinishReason::kAbort;
        RC_ASSERT((is_aborted ? is_start_of : same_answer)(outputs[i], expected));
        reached.num_aborts += is_aborted ? 1 : 0;
        reached.num_stops += outputs[i].finish_reason == FinishReason::kStop ? 1 : 0;
        reached.num_cached_tokens += outputs[i].num_cached_tokens;
        // The conversation's next turn reads the blocks that this turn added to the prefix cache.
        std::vector<TokenId>& prompt = jobs[i].request.prompt_token_ids;
        if (jobs[i].pictures.empty()) {
          std::ranges::copy(expected.token_ids, std::back_inserter(prompt));
          prompt.resize(std::min<std::size_t>(prompt.size() + 1, kMaxLength - 1), 7);
        }
        SamplingParams& sampling = jobs[i].request.sampling;
        sampling.min_tokens = std::min(sampling.min_tokens, sampling.max_tokens = 4);
      }
    }
    const EngineStats stats = rig.engine().stats();
    RC_ASSERT(stats.num_used_blocks == 0);
    rig.engine().stop();
    reached.num_drafts += stats.num_drafts;
    reached.num_tokens_from_slots += rig.device.num_tokens_from_slots;
  });
  EXPECT_GT(reached.num_stops, 0);
  EXPECT_GT(reached.num_aborts, 0);
  EXPECT_GT(reached.num_cached_tokens, 0);
  EXPECT_GT(reached.num_tokens_from_slots, 0);
  EXPECT_GT(reached.num_drafts, 0);
}

TEST(Overlap, PreemptionWithATokenInFlightChangesNoAnswer) {
  for (const char* model : {"llama-awq", "qwen3.5", "gemma4"}) {
    EngineOptions options = options_for(model);
    options.max_model_len = 192;
    const std::vector<Job> jobs = {{make_request(5, 192)}, {make_request(9, 192, 1)}};
    const std::vector<Output> expected = Rig(options, false).run(jobs);
    options.kv_cache_memory_bytes = tight_cache_bytes(options, 0, 3);
    Rig tight(options);
    EXPECT_TRUE(std::ranges::equal(tight.run(jobs), expected, same_answer)) << model;
    EXPECT_GT(tight.engine().stats().num_preemptions, 0) << model;
  }
}

// The second request repeats the first, a few tokens behind. Once it is preempted it can share the
// first one's blocks, so there is room for it again while its token is still in flight.
TEST(Overlap, APreemptedRequestStartsAgainOnlyOnceItsTokenIsKnown) {
  EngineOptions options = options_for("llama");
  options.max_model_len = kMaxLength;
  const Job behind{make_request(5, kMaxLength)};
  const Output expected = answer_alone(options, behind);
  options.kv_cache_memory_bytes = tight_cache_bytes(options, 2, 0);
  for (const int lead : {0, 1, 2}) {
    Job ahead = behind;
    std::copy_n(expected.token_ids.begin(), lead,
                std::back_inserter(ahead.request.prompt_token_ids));
    Rig rig(options);
    EXPECT_TRUE(same_answer(rig.run({ahead, behind})[1], expected)) << lead;
    EXPECT_GT(rig.engine().stats().num_preemptions, 0) << lead;
    // Its output is in the cache under the right keys.
    Job next_turn{make_request(5, 2)};
    std::copy_n(expected.token_ids.begin(), 150,
                std::back_inserter(next_turn.request.prompt_token_ids));
    EXPECT_EQ(rig.run({next_turn})[0].num_cached_tokens, 144) << lead;
  }
}

// Full attention; a sliding window; recurrent layers and images; images that are seen whole.
INSTANTIATE_TEST_SUITE_P(Of, OverlappedAnswers,
                         ::testing::Values(Scene{"llama-awq", "auto", {"llama-r8", "llama-head"}},
                                           Scene{"mistral", "auto", {"mistral-r4"}},
                                           Scene{"qwen3.5", "auto", {"qwen3.5-all"}},
                                           Scene{"gemma4", "auto", {"gemma4-all"}}),
                         [](const auto& scene) { return name_of(scene.param); });

}  // namespace
}  // namespace graft::test
