#include <fmt/format.h>

#include <numeric>

#include "engine/overlap/rig.h"

namespace graft::test {
namespace {

// Always drafts, since on models this small it never pays.
std::string fixed_drafts(std::string_view method, const std::filesystem::path& draft, int depth,
                         std::string_view more = "") {
  return fmt::format(
      R"({{"method": "{}", "model": "{}", "num_speculative_tokens": {}, "adaptive": false{}}})",
      method, draft.string(), depth, more);
}

std::uint64_t count_accepted(const EngineStats& stats) {
  const auto& counts = stats.num_accepted_tokens_per_position;
  return std::accumulate(counts.begin(), counts.end(), std::uint64_t{0});
}

struct Pairing {
  Scene target;
  const char* method;
  const char* draft;
  bool is_recurrent = false;  // then states run out before blocks do, and nothing is preempted
};

const std::vector<Pairing> kPairings = {
    {{"llama-awq", "auto", {"llama-r8", "llama-head"}}, "draft_model", "models/llama-gptq"},
    // Drafts with fewer tokens and a window, with more tokens, and with recurrent layers.
    {{"gemma3", "fp8", {"gemma3-all"}}, "draft_model", "models/mistral"},
    {{"mistral", "auto", {"mistral-r4"}}, "draft_model", "models/granite-hybrid", true},
    {{"qwen3.5-text", "auto", {"qwen3.5-text-all"}}, "draft_model", "models/qwen3.5", true},
    {{"qwen3.5-moe-gptq", "int8", {"qwen3.5-moe-all"}}, "mtp", "drafts/mtp-qwen3.5-moe", true},
    {{"deepseek-v3", "auto", {"deepseek-v3-all"}}, "mtp", "drafts/mtp-deepseek-v3"},
    {{"../drafts/llama-deep", "auto", {}}, "eagle3", "drafts/eagle3-safeailab"},
};

class DraftedAnswers : public ::testing::TestWithParam<Pairing> {};

TEST_P(DraftedAnswers, EqualThoseOfAnEngineWithNoDraftsAndNoCache) {
  const auto& [scene, method, draft, is_recurrent] = GetParam();
  EngineOptions options = options_for(scene.model);
  options.max_model_len = kMaxLength;
  options.kv_cache_dtype = scene.kv_cache_dtype;
  options.enable_prefix_caching = false;
  Rig cold(options, false);
  std::uint64_t num_accepted = 0;
  std::uint64_t num_drafted = 0;
  std::uint64_t num_preemptions = 0;
  int num_cases = 0;
  check_property(4, [&] {
    std::vector<Job> jobs(6);
    for (Job& job : jobs) {
      job = any_job(scene, cold.engine().info().image_tokens.has_value());
      // Unrelated networks agree only where there is little to choose from.
      if (*between(0, 1) == 0) job.request.sampling.allowed_token_ids = {6, 12};
      job.request.is_constrained =
          job.request.sampling.allowed_token_ids.empty() && *between(0, 3) == 0;
    }
    // Together these two outgrow the cache.
    for (int i = 0; num_cases == 0 && i < 2; ++i) jobs[i] = {make_request(5, 110, i)};
    EngineOptions loaded = options;
    loaded.speculative_config = fixed_drafts(method, fixture(draft), *between(1, 5));
    loaded.kv_cache_memory_bytes = tight_cache_bytes(loaded, *between(0, 3), *between(4, 12));
    loaded.max_num_batched_tokens = *between(0, 1) == 0 ? *between(4, 12) : *between(13, 300);
    loaded.enable_prefix_caching = *between(0, 3) > 0;
    // The policy starts and stops drafting, which the last case covers.
    if (++num_cases == 4) {
      loaded.speculative_config =
          fmt::format(R"({{"method": "{}", "model": "{}"}})", method, fixture(draft).string());
    }
    Rig rig(loaded, /*is_asynchronous=*/num_cases % 2 == 0);
    RC_ASSERT(rig.engine().info().warnings.empty());

    for (int turn = 0; turn < 2; ++turn) {
      const std::vector<Output> outputs = rig.run(jobs);
      const std::vector<Output> expected = cold.run(jobs);
      for (std::size_t i = 0; i < jobs.size(); ++i) {
        RC_ASSERT(same_answer(outputs[i], expected[i]));
        // The next turn reads what the drafts have left in both caches.
        std::vector<TokenId>& prompt = jobs[i].request.prompt_token_ids;
        if (jobs[i].pictures.empty()) {
          std::ranges::copy(expected[i].token_ids, std::back_inserter(prompt));
          prompt.resize(std::min<std::size_t>(prompt.size(), kMaxLength - 1));
        }
        jobs[i].request.sampling.max_tokens = 6;
      }
    }
    const EngineStats stats = rig.engine().stats();
    RC_ASSERT(stats.num_used_blocks == 0);
    num_accepted += count_accepted(stats);
    num_drafted += stats.num_draft_tokens;
    num_preemptions += stats.num_preemptions;
  });
  EXPECT_GT(num_accepted, 0);
  EXPECT_LT(num_accepted, num_drafted);
  EXPECT_TRUE(is_recurrent || num_preemptions > 0) << "the cases no longer reach preemption";
}

INSTANTIATE_TEST_SUITE_P(Of, DraftedAnswers, ::testing::ValuesIn(kPairings),
                         [](const auto& pairing) {
                           return name_of(
                               {std::filesystem::path(pairing.param.draft).filename().c_str()});
                         });

// A model that drafts for itself is right unless its cache, its states or its random numbers
// differ.
class OwnDrafts : public ::testing::TestWithParam<const char*> {};

TEST_P(OwnDrafts, AreAllAcceptedThroughPreemptionSleepAndCacheHits) {
  EngineOptions options = options_for(GetParam());
  options.max_model_len = 192;
  options.max_num_batched_tokens = 24;
  options.kv_cache_memory_bytes = 2 * tight_cache_bytes(options, 0, 3);
  options.speculative_config = fixed_drafts("draft_model", options.model, 3);
  Rig rig(options);
  std::vector<Job> jobs = {{make_request(20, 172)}, {make_request(20, 172)}, {make_request(37, 9)}};
  jobs[1].request.sampling = {.max_tokens = 172,
                              .temperature = 1.5F,
                              .top_p = 0.9F,
                              .frequency_penalty = 0.5F,
                              .seed = 3,
                              .ignore_eos = true};
  for (int turn = 0; turn < 3; ++turn) {
    const std::uint64_t before = rig.engine().stats().num_draft_tokens;
    rig.run(jobs);
    EXPECT_GT(rig.engine().stats().num_draft_tokens, before + 40);
    if (turn == 1) {
      rig.engine().set_activity(Activity::kAsleep);
      rig.engine().set_activity(Activity::kRunning);
    }
  }
  const EngineStats stats = rig.engine().stats();
  EXPECT_EQ(count_accepted(stats), stats.num_draft_tokens);
  EXPECT_GT(stats.num_preemptions, 0);
}

INSTANTIATE_TEST_SUITE_P(Of, OwnDrafts, ::testing::Values("llama-mha", "qwen2", "qwen3.5-text"),
                         [](const auto& model) { return name_of({model.param}); });

TEST(NetworkDrafter, ARecurrentDraftGoesOnAsIfItHadNeverBeenWrong) {
  EngineOptions options = options_for("qwen3.5-text");
  options.speculative_config =
      fixed_drafts("draft_model", options.model, 3, R"(, "draft_sample_method": "greedy")");
  Engine engine(options);
  Request request = make_request(9, 60);
  request.sampling.temperature = 0.7F;
  request.sampling.seed = 2;
  const Output output = engine.generate({request}).front();

  // A greedy draft of the model itself is right exactly where the sampled token has rank 1.
  std::uint64_t expected = 0;
  for (int index = 1; index < 60; ++index) {
    for (int depth = 0; depth < 3 && index < 59 && output.logprobs[index].rank == 1;
         ++depth, ++index)
      ++expected;
  }
  EXPECT_EQ(count_accepted(engine.stats()), expected);
  EXPECT_THAT(expected, ::testing::AllOf(::testing::Gt(5), ::testing::Lt(40)));
}

TEST(NetworkDrafter, ADraftThatIsNotFiniteFailsNoRequest) {
  const TempFolder draft("models/llama-mha");
  draft.edit_tensors("model.safetensors", [](std::vector<StoredTensor>& tensors) {
    for (const char* name : {"model.layers.0.input_layernorm.weight", "model.norm.weight"}) {
      tensor_named(tensors, name) = make_tensor(name, DType::kF32, {32}, std::vector(32, 3e38F));
    }
  });
  EngineOptions options = options_for("llama-mha");
  const Output expected = run_cold(options, make_request(20, 12));
  options.speculative_config = fixed_drafts("draft_model", draft.path(), 3);
  Engine engine(options);
  ASSERT_THAT(engine.info().warnings, ::testing::IsEmpty());
  for (int turn = 0; turn < 2; ++turn) {
    EXPECT_TRUE(same_answer(engine.generate({make_request(20, 12)}).front(), expected));
  }
  EXPECT_EQ(engine.stats().num_draft_tokens, 0);
}

TEST(NetworkDrafter, ADraftWhoseCacheDoesNotFitIsLeftOut) {
  EngineOptions options = options_for("llama-mha");
  options.max_model_len = 96;
  options.kv_cache_memory_bytes = tight_cache_bytes(options, 0, 0);
  options.speculative_config = fixed_drafts("draft_model", options.model, 3);
  Engine engine(options);
  EXPECT_THAT(engine.info().warnings,
              ::testing::ElementsAre(::testing::ContainsRegex("without speculation.*KV cache")));
  EXPECT_EQ(engine.generate({make_request(80, 16)}).front().token_ids.size(), 16);
}

}  // namespace
}  // namespace graft::test
