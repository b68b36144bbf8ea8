#include <poll.h>

#include <cmath>
#include <thread>

#include "support/engines.h"

namespace graft::test {
namespace {

using namespace std::chrono_literals;

const std::filesystem::path kAdapterA = fixture("adapters/llama-r8");
const std::filesystem::path kAdapterB = fixture("adapters/llama-qv");

Request with_adapter(Request request, std::shared_ptr<const Adapter> adapter) {
  request.adapter = std::move(adapter);
  return request;
}

// Polls until `id` ends, and returns its last output.
Output wait_for(Engine& engine, RequestId id) {
  for (;;) {
    for (const Output& output : engine.poll(1s)) {
      if (output.request_id == id && output.finish_reason) return output;
    }
  }
}

class EngineTest : public ::testing::Test {
 protected:
  Output run(const Request& request) { return engine_.generate({request}).front(); }

  EngineOptions options_ = options_for("llama");
  Engine engine_{options_};
};

TEST_F(EngineTest, ThePrefixCacheKeepsAdaptersAndSaltsApart) {
  const Request request = make_request(70, 4);
  const std::vector<std::filesystem::path> turns = {kAdapterA, kAdapterB, "", kAdapterA};
  for (std::size_t turn = 0; turn < turns.size(); ++turn) {
    const auto& folder = turns[turn];
    const Output output =
        run(with_adapter(request, folder.empty() ? nullptr : engine_.load_adapter(folder)));
    EXPECT_TRUE(same_answer(output, run_cold(options_, request, folder))) << turn;
    EXPECT_EQ(output.num_cached_tokens, turn == 3 ? 64 : 0) << turn;
  }
  Request salted = request;
  salted.cache_salt = "tenant";
  EXPECT_EQ(run(salted).num_cached_tokens, 0);
  EXPECT_EQ(run(salted).num_cached_tokens, 64);
  engine_.reset_prefix_cache();
  EXPECT_EQ(run(salted).num_cached_tokens, 0);
  EXPECT_EQ(engine_.stats().num_prefix_queries, 7 * 70);
  EXPECT_EQ(engine_.stats().num_prefix_hits, 2 * 64);
}

TEST_F(EngineTest, ChoicesThatShareTheirSamplingEqualRequestsOfTheirOwn) {
  std::vector<Request> shared = {make_request(40, 6), make_request(21, 6)};
  const auto sampling =
      std::make_shared<const SamplingParams>(SamplingParams{.max_tokens = 6,
                                                            .seed = 3,
                                                            .choice_index = 5,
                                                            .logit_bias = {{7, 4.0F}},
                                                            .logprobs = 2,
                                                            .prompt_logprobs = 1});
  std::vector<Request> separate;
  for (Request& request : shared) {
    for (int choice = 0; choice < 3; ++choice) {
      SamplingParams& own = separate.emplace_back(request).sampling = *sampling;
      own.choice_index += choice;
      if (choice > 0) own.prompt_logprobs.reset();
    }
    request.num_choices = 3;
    request.shared_sampling = sampling;
  }
  const std::vector<Output> got = engine_.generate(shared);
  const std::vector<Output> wanted = engine_.generate(separate);
  ASSERT_EQ(got.size(), 6);
  for (std::size_t i = 0; i < got.size(); ++i) EXPECT_TRUE(same_answer(got[i], wanted[i])) << i;
  EXPECT_NE(got[1].token_ids, got[2].token_ids);

  shared.back().num_choices = 0;
  EXPECT_THROW(engine_.submit(shared), RequestError);
}

TEST_F(EngineTest, AnAdapterReplacedUnderItsPathDoesNotMeetItsOldCache) {
  const Request request = make_request(70, 4);
  const TempFolder folder("adapters/llama-r8");
  const auto original = engine_.load_adapter(folder.path());
  const Output before = run(with_adapter(request, original));
  const auto expect_fresh = [&] {
    const Output after = run(with_adapter(request, engine_.load_adapter(folder.path())));
    EXPECT_EQ(after.num_cached_tokens, 0);
    EXPECT_FALSE(same_answer(after, before));
    EXPECT_TRUE(same_answer(after, run_cold(options_, request, folder.path())));
  };
  folder.patch_json("adapter_config.json", R"({"lora_alpha": 3})");
  expect_fresh();
  folder.edit_tensors("adapter_model.safetensors", [](auto& tensors) {
    const std::string layer = "base_model.model.model.layers.0.self_attn.";
    std::swap(tensor_named(tensors, layer + "k_proj.lora_A.weight").bytes,
              tensor_named(tensors, layer + "v_proj.lora_A.weight").bytes);
  });
  expect_fresh();
  EXPECT_TRUE(same_answer(run(with_adapter(request, original)), before));
}

TEST_F(EngineTest, ABadRequestNamesItsFieldAndQueuesNothing) {
  const std::vector<std::pair<Request, const char*>> cases = {
      {{}, "prompt is empty"},
      {{{5, 100000}}, "100000"},
      {{{-1}}, "prompt"},
      {make_request(1024, 1), "maximum context length"},
      {{{5}, {.max_tokens = 0}}, "max_tokens"},
      {{{5}, {.temperature = NAN}}, "temperature"},
      {{{5}, {.top_p = 0}}, "top_p"},
      {{{5}, {.repetition_penalty = 0}}, "repetition_penalty"},
      {{{5}, {.logit_bias = {{-4, 1.0F}}}}, "logit_bias"},
      {{{5}, {.allowed_token_ids = {100000}}}, "allowed_token_ids"},
      {{{5}, {.logprobs = -1}}, "logprobs"},
      {{{5}, {.bad_words = {{5}, {}}}}, "bad_words"},
      {{{5}, {.bad_words = {{5, 100000}}}}, "bad_words"},
      {{{5}, {.logprob_token_ids = {-1}}}, "logprob_token_ids"},
      {{.prompt_token_ids = {5}, .priority = 1}, "--scheduling-policy priority"},
      {{.prompt_token_ids = {5}, .images = {nullptr}}, "vision tower"},
      {{{5}, {}, Engine(options_).load_adapter(kAdapterA)}, "adapter"},
  };
  for (const auto& bad : cases) {
    EXPECT_THAT(
        [&] {
          engine_.submit({make_request(3, 1), bad.first});
        },
        throws_with<RequestError>(bad.second));
  }
  EXPECT_EQ(run(make_request(3, 1)).finish_reason, FinishReason::kLength);
  EXPECT_EQ(engine_.stats().num_generated_tokens, 1);
}

TEST_F(EngineTest, StopTokensWaitForMinTokensAndTheContextEndsARequest) {
  Request request{{5},
                  {.min_tokens = 3,
                   .temperature = 0,
                   .stop_token_ids = {9},
                   .ignore_eos = true,
                   .logit_bias = {{9, 100.0F}}}};
  const Output stopped = run(request);
  EXPECT_EQ(stopped.token_ids.size(), 4);
  EXPECT_EQ(stopped.token_ids.back(), 9);
  EXPECT_EQ(stopped.finish_reason, FinishReason::kStop);

  const Output cut = run(make_request(1021, std::numeric_limits<int>::max()));
  EXPECT_EQ(cut.token_ids.size(), 3);
  EXPECT_EQ(cut.finish_reason, FinishReason::kLength);
}

TEST_F(EngineTest, PromptLogprobsEqualThoseOfGeneratingTheSameTokens) {
  Request request = make_request(150, 20);
  const Output generated = run(request);
  std::ranges::copy(generated.token_ids, std::back_inserter(request.prompt_token_ids));
  request.sampling.prompt_logprobs = request.sampling.logprobs;
  const Output scored = run(request);
  ASSERT_EQ(scored.prompt_logprobs.size(), 169);
  EXPECT_EQ(scored.num_cached_tokens, 0);
  EXPECT_TRUE(std::ranges::equal(std::span(scored.prompt_logprobs).last(20), generated.logprobs));
}

TEST_F(EngineTest, ARequestThatOverflowsFailsAloneAndLeavesNothingCached) {
  const TempFolder folder("adapters/llama-r8");
  folder.patch_json("adapter_config.json", R"({"lora_alpha": 1e30})");
  Request bad = with_adapter(make_request(40, 4), engine_.load_adapter(folder.path()));
  const Request good = make_request(40, 4);
  const auto outputs = engine_.generate({bad, good});
  EXPECT_EQ(outputs[0].finish_reason, FinishReason::kError);
  EXPECT_THAT(outputs[0].error, ::testing::HasSubstr("NaN"));
  EXPECT_TRUE(same_answer(outputs[1], run_cold(options_, good)));
  EXPECT_EQ(run(bad).num_cached_tokens, 0);
  bad.sampling.prompt_logprobs = 1;
  EXPECT_EQ(run(bad).finish_reason, FinishReason::kError);
  EXPECT_TRUE(same_answer(run(make_request(5, 30, 1)), run_cold(options_, make_request(5, 30, 1))));
}

TEST_F(EngineTest, TheDescriptorIsReadableExactlyWhileOutputsWait) {
  pollfd descriptor{engine_.output_fd(), POLLIN, 0};
  run(make_request(3, 2));
  EXPECT_EQ(::poll(&descriptor, 1, 0), 0);
  const RequestId id = engine_.submit({make_request(3, 1)}).front();
  EXPECT_EQ(::poll(&descriptor, 1, -1), 1);
  EXPECT_EQ(engine_.poll().at(0).request_id, id);
  EXPECT_EQ(::poll(&descriptor, 1, 0), 0);
}

TEST_F(EngineTest, SeveralThreadsMayGenerateAndLoadAtOnce) {
  const Output cold = run_cold(options_, make_request(20, 5), kAdapterA);
  std::vector<std::jthread> clients(4);
  for (std::jthread& client : clients) {
    client = std::jthread([&] {
      for (int i = 0; i < 3; ++i) {
        EXPECT_TRUE(same_answer(
            run(with_adapter(make_request(20, 5), engine_.load_adapter(kAdapterA))), cold));
        EXPECT_LE(engine_.stats().num_running, 4);
      }
    });
  }
}

// Runs constrained requests to their ends, allowing only even ids, and joins their outputs.
std::vector<Output> run_with_even_masks(Engine& engine, const std::vector<Request>& requests) {
  const std::vector<std::uint32_t> even(engine.info().vocab_size / 32 + 1, 0x55555555);
  const std::vector<RequestId> ids = engine.submit(requests);
  for (const RequestId id : ids) engine.allow_tokens(id, even);
  std::vector<Output> joined(ids.size());
  for (std::size_t num_open = ids.size(); num_open > 0;) {
    for (const Output& output : engine.poll(1min)) {
      Output& whole = joined.at(output.request_id - ids.front());
      std::ranges::copy(output.token_ids, std::back_inserter(whole.token_ids));
      std::ranges::copy(output.logprobs, std::back_inserter(whole.logprobs));
      whole.finish_reason = output.finish_reason;
      num_open -= output.finish_reason ? 1 : 0;
      engine.allow_tokens(output.request_id, even);
    }
  }
  return joined;
}

TEST(Constraints, MasksActAsAllowedIdsDoAndSurvivePreemption) {
  EngineOptions options = options_for("llama");
  options.logprobs_mode = "processed_logprobs";
  Engine roomy(options);
  options.kv_cache_memory_bytes = roomy.info().kv_cache_bytes / roomy.info().num_blocks * 8;
  Engine tight(options);
  std::vector<Request> masked;
  std::vector<Request> listed;
  for (int i = 0; i < 4; ++i) {
    masked.emplace_back(make_request(10, 100, i)).is_constrained = true;
    auto& allowed = listed.emplace_back(make_request(10, 100, i)).sampling.allowed_token_ids;
    for (TokenId id = 0; id < roomy.info().vocab_size; id += 2) allowed.push_back(id);
  }
  EXPECT_TRUE(
      std::ranges::equal(run_with_even_masks(tight, masked), roomy.generate(listed), same_answer));
  EXPECT_GT(tight.stats().num_preemptions, 0);
}

TEST_F(EngineTest, ARequestWithoutItsMaskIsComputedButHoldsUpNobody) {
  const Request free = make_request(20, 5);
  Request gated = free;
  gated.is_constrained = true;
  EXPECT_THROW(run(gated), RequestError);
  const std::vector<RequestId> ids = engine_.submit({gated, gated, gated});
  EXPECT_EQ(run(make_request(3, 4, 1)).token_ids.size(), 4);
  EXPECT_EQ(engine_.stats().num_computed_tokens, 20 + 4 + 4 + 6);
  EXPECT_TRUE(engine_.poll().empty());
  while (engine_.stats().step_seconds_so_far > 0) std::this_thread::yield();

  engine_.allow_tokens(ids[0], {0});
  const Output failed = wait_for(engine_, ids[0]);
  EXPECT_THAT(failed.error, ::testing::HasSubstr("No token is left"));
  EXPECT_TRUE(failed.no_token_allowed);
  engine_.abort(ids[1]);
  EXPECT_EQ(wait_for(engine_, ids[1]).finish_reason, FinishReason::kAbort);
  for (const RequestId id : ids) engine_.allow_tokens(id, {});
  while (engine_.stats().num_running > 0) std::this_thread::yield();
  EXPECT_EQ(run(free).token_ids.back(), wait_for(engine_, ids[2]).token_ids.back());
  EXPECT_EQ(engine_.stats().num_used_blocks, 0);
}

TEST(Priorities, TheLowestStartsFirst) {
  EngineOptions options = options_for("llama");
  options.scheduling_policy = "priority";
  options.max_num_seqs = 1;
  std::vector requests(3, make_request(20, 1));
  requests[1].priority = -1;
  const std::vector<Output> outputs = Engine(options).generate(requests);
  // Only the first to run finds nothing in the cache.
  for (int i = 0; i < 3; ++i) EXPECT_EQ(outputs[i].num_cached_tokens, i == 1 ? 0 : 16);
  EXPECT_GT(outputs[2].queued_seconds, 0);
}

// Enough work that the last request is still waiting when the test acts.
class BusyEngineTest : public ::testing::Test {
 protected:
  static EngineOptions one_at_a_time() {
    EngineOptions options = options_for("llama");
    options.max_num_seqs = 1;
    return options;
  }

  Engine engine_{one_at_a_time()};
  std::shared_ptr<const Adapter> adapter_ = engine_.load_adapter(kAdapterA);
  std::vector<RequestId> ids_ =
      engine_.submit(std::vector(500, with_adapter(make_request(3, 1000), adapter_)));
};

TEST_F(BusyEngineTest, AbortingFreesBlocksAndAdapters) {
  const std::weak_ptr<const Adapter> weak = std::exchange(adapter_, nullptr);
  ASSERT_FALSE(engine_.poll(1min).empty());
  EXPECT_FALSE(weak.expired());
  for (const RequestId id : ids_) engine_.abort(id);
  EXPECT_EQ(wait_for(engine_, ids_.back()).finish_reason, FinishReason::kAbort);
  EXPECT_EQ(engine_.stats().num_used_blocks, 0);
  EXPECT_EQ(engine_.stats().num_waiting, 0);
  EXPECT_TRUE(weak.expired());
}

TEST_F(BusyEngineTest, StoppingEndsEveryRequestAndRefusesMore) {
  EXPECT_FALSE(engine_.failure());
  engine_.stop();
  const auto outputs = engine_.poll();
  ASSERT_EQ(outputs.size(), ids_.size());
  EXPECT_EQ(outputs.back().finish_reason, FinishReason::kAbort);
  EXPECT_TRUE(engine_.failure());
  EXPECT_THROW(engine_.submit({make_request(3, 1)}), EngineStoppedError);
}

TEST(AdapterSlots, WithOneSlotBWaitsOnlyForRequestsThatCameBeforeIt) {
  EngineOptions options = options_for("llama");
  options.max_loras = 1;
  Engine engine(options);
  std::vector requests(50, with_adapter(make_request(3, 10), engine.load_adapter(kAdapterA)));
  requests[2].adapter = engine.load_adapter(kAdapterB);
  engine.generate(requests);
  // Two requests for A run, then B alone, then the remaining ones for A. If those had overtaken B,
  // there would be 20 steps.
  EXPECT_EQ(engine.stats().num_steps, 30);
}

TEST(AdapterSlots, WithNoLimitDifferentAdaptersShareEveryStep) {
  Engine engine(options_for("llama"));
  std::vector requests(40, make_request(3, 10));
  for (Request& request : requests) request.adapter = engine.load_adapter(kAdapterB);
  engine.generate(requests);
  EXPECT_EQ(engine.stats().num_steps, 10);
}

TEST(SmallCache, APromptThatCanNeverFitIsRefusedAndTheRestSurvivePreemption) {
  EngineOptions options = options_for("llama");
  const EngineInfo roomy = Engine(options).info();
  options.kv_cache_memory_bytes = roomy.kv_cache_bytes / roomy.num_blocks * 8;
  Engine engine(options);
  EXPECT_THAT([&] { engine.submit({make_request(200, 1)}); }, throws_with<RequestError>("128"));

  std::vector<Request> requests(6);
  for (int i = 0; i < 6; ++i) requests[i] = make_request(10, 100, i);
  const auto outputs = engine.generate(requests);
  for (int i = 0; i < 6; ++i)
    EXPECT_TRUE(same_answer(outputs[i], run_cold(options_for("llama"), requests[i])));
  EXPECT_GT(engine.stats().num_preemptions, 3);
  EXPECT_LT(engine.stats().num_computed_tokens, 2 * 6 * 110);
}

}  // namespace
}  // namespace graft::test
