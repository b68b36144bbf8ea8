#include <algorithm>

#include "backend/cpu/instruction_sets.h"
#include "engine/traffic.h"
#include "support/engines.h"
#include "support/properties.h"

namespace graft::test {
namespace {

const std::vector<Scene> kScenes = {
    {"llama-awq", "auto", {"llama-r8", "llama-r64", "llama-qv", "llama-head"}},
    {"llama-gptq", "fp8", {"llama-r8", "llama-qv"}},
    {"llama-odd", "int8", {"llama-odd-r3"}},
    {"mistral", "auto", {"mistral-r4"}},
    {"qwen3", "fp8_e5m2", {"qwen3-r4"}},
};

const std::vector<Scene> kFamilyScenes = {
    {"qwen3-moe", "auto", {"qwen3-moe-all", "qwen3-moe-fused"}},
    {"qwen3.5", "auto", {"qwen3.5-all", "qwen3.5-gates", "qwen3.5-dora-norms"}},
    {"qwen3.5-awq", "int8", {"qwen3.5-qkv"}},
    {"qwen3.5-moe-gptq", "auto", {"qwen3.5-moe-all"}},
    {"qwen2.5-vl", "auto", {"qwen2.5-vl-all"}},
    {"qwen3-vl", "auto", {"qwen3-vl-all"}},
    {"mistral3", "auto", {"mistral3-all"}},
    {"gemma4-unified", "auto", {"gemma4-unified-all"}},
    {"llama4", "auto", {"llama4-all"}},
    {"internvl-hf", "auto", {"internvl-hf-all"}},
    {"internvl-fp8", "auto", {"internvl-chat-all"}},
    {"gemma3", "fp8", {"gemma3-all"}},
    {"gemma4", "auto", {"gemma4-all"}},
    {"gemma4-moe", "auto", {"gemma4-moe-all"}},
    {"gemma2", "fp8", {"gemma2-all"}},
    {"gpt2", "auto", {"gpt2-all", "gpt2-dora"}},
    {"phi3", "int8", {"phi3-all", "phi3-dora"}},
    {"gpt-oss-mxfp4", "auto", {"gpt-oss-all"}},
    {"glm4-moe", "auto", {"glm4-moe-all", "glm4-moe-fused"}},
    {"deepseek-v3", "auto", {"deepseek-v3-all", "deepseek-v3-dora"}},
    {"granite-hybrid", "auto", {"granite-hybrid-all", "granite-hybrid-dora"}},
    {"lfm2", "auto", {"lfm2-all"}},
    {"nemotron-h", "fp8", {"nemotron-h-all", "nemotron-h-fused"}},
    {"qwen3-next", "auto", {"qwen3-next-all"}},
};

std::vector<std::string> backend_names() {
  std::vector<std::string> names = {"reference"};
  for (const cpu::KernelTable* kernels : cpu::supported_kernels())
    names.emplace_back(kernels->name);
  return names;
}

class Invariance : public ::testing::TestWithParam<std::string> {
 protected:
  static EngineOptions options_of(const char* model) {
    EngineOptions options = options_for(model);
    options.max_model_len = kMaxLength;
    (GetParam() == "reference" ? options.dtype : options.instruction_set) =
        GetParam() == "reference" ? "float32" : GetParam();
    return options;
  }
};

TEST_P(Invariance, EveryRequestEqualsItselfAloneOnAFreshEngine) {
  std::uint64_t num_preemptions = 0;
  int num_cached_tokens = 0;
  check_property(GetParam() == "reference" ? 6 : 12, [&] {
    const Scene& scene = kScenes[*between(0, static_cast<int>(kScenes.size()) - 1)];
    EngineOptions options = options_of(scene.model);
    options.kv_cache_dtype = scene.kv_cache_dtype;
    options.int8_rounding = *between(0, 4) > 0;
    std::vector<Job> jobs(*between(4, 8));
    for (Job& job : jobs) job = any_job(scene);

    Engine engine(any_load_settings(options));
    const std::vector<Output> first = run_together(engine, jobs);
    const std::vector<Output> warm = run_together(engine, jobs);
    for (std::size_t i = 0; i < jobs.size(); ++i) {
      const Output cold = run_cold(options, jobs[i].request, jobs[i].adapter);
      RC_ASSERT(same_answer(first[i], cold));
      RC_ASSERT(same_answer(warm[i], cold));
      num_cached_tokens += warm[i].num_cached_tokens;
    }
    RC_ASSERT(engine.stats().num_used_blocks == 0);
    num_preemptions += engine.stats().num_preemptions;
  });
  EXPECT_GT(num_preemptions, 0) << "the cases no longer reach preemption";
  EXPECT_GT(num_cached_tokens, 0) << "the cases no longer reach the prefix cache";
}

TEST_P(Invariance, ARequestRepeatsAloneAndAmongThirtyOneOthers) {
  EngineOptions options = options_of("llama-awq");
  options.num_threads = 2;
  options.enable_prefix_caching = false;
  Engine engine(options);
  std::vector<Job> jobs;
  for (int i = 0; i < 32; ++i) {
    Job& job = jobs.emplace_back(Job{make_request(3 + i, 3, i)});
    if (i % 2 == 1) job.adapter = fixture("adapters/llama-r8");
    if (i % 4 >= 2) job.request.sampling = {.max_tokens = 3, .seed = 5, .logprobs = 3};
  }
  const std::vector<Output> among = run_together(engine, jobs);
  for (int run = 0; run < 20; ++run) {
    for (int i = 0; i < 4; ++i)
      ASSERT_TRUE(same_answer(run_together(engine, {jobs[i]})[0], among[i]));
  }
}

class FamilyInvariance : public ::testing::TestWithParam<Scene> {};

TEST_P(FamilyInvariance, EveryRequestEqualsItselfAloneWithNoCache) {
  EngineOptions options = options_for(GetParam().model);
  options.max_model_len = kMaxLength;
  options.kv_cache_dtype = GetParam().kv_cache_dtype;
  options.enable_prefix_caching = false;
  Engine alone(options);
  int num_cached_tokens = 0;
  check_property(2, [&] {
    std::vector<Job> jobs(6);
    for (Job& job : jobs) job = any_job(GetParam(), alone.info().image_tokens.has_value());
    EngineOptions loaded = any_load_settings(options);
    loaded.enable_prefix_caching = true;
    Engine engine(loaded);
    const std::vector<Output> together = run_together(engine, jobs);
    for (std::size_t i = jobs.size(); i-- > 0;) {
      const Output cold = run_together(alone, {jobs[i]}).front();
      const Output warm = run_together(engine, {jobs[i]}).front();
      RC_ASSERT(same_answer(together[i], cold));
      RC_ASSERT(same_answer(warm, cold));
      num_cached_tokens += together[i].num_cached_tokens + warm.num_cached_tokens;
    }
    // That traffic may evict every snapshot of a recurrent state before it is used.
    const Job repeated{make_request(40, 2), jobs[0].adapter};
    run_together(engine, {repeated});
    const Output resumed = run_together(engine, {repeated}).front();
    RC_ASSERT(same_answer(resumed, run_together(alone, {repeated}).front()));
    num_cached_tokens += resumed.num_cached_tokens;
    RC_ASSERT(engine.stats().num_used_blocks == 0);
  });
  EXPECT_GT(num_cached_tokens, 0) << "the cases no longer reach the prefix cache";
}

TEST_P(FamilyInvariance, NeitherPreemptionNorStepsSmallerThanAnImageChangeAnAnswer) {
  EngineOptions options = options_for(GetParam().model);
  options.max_model_len = 192;
  Engine roomy(options);
  options.kv_cache_memory_bytes = tight_cache_bytes(options, 0, 3);
  options.max_num_batched_tokens = 7;
  Engine tight(options);
  std::vector<Job> jobs = {{make_request(5, 192)}, {make_request(5, 192, 1)}};
  if (roomy.info().image_tokens) jobs[1].pictures = {0};
  const std::vector<Output> expected = run_together(roomy, jobs);
  EXPECT_TRUE(std::ranges::equal(run_together(tight, jobs), expected, same_answer));
  EXPECT_GT(tight.stats().num_preemptions, 0);
}

// With few tokens to choose from, an output repeats itself often but not always.
TEST_P(FamilyInvariance, DraftsThatAreRightOrWrongChangeNoAnswer) {
  EngineOptions options = options_for(GetParam().model);
  options.max_model_len = kMaxLength;
  Engine plain(options);
  options.speculative_config = kLookup;
  Engine guessing(options);
  std::vector<Job> jobs(3, {make_request(9, 40), fixture("adapters") / GetParam().adapters[0]});
  jobs[0].request.sampling.allowed_token_ids = {5, 12, 19};
  jobs[1].request.sampling = {.max_tokens = 40,
                              .temperature = 2,
                              .frequency_penalty = 0.1F,
                              .seed = 1,
                              .allowed_token_ids = {5, 12},
                              .logprobs = 2};
  jobs[2].adapter.clear();
  if (plain.info().image_tokens) jobs[2].pictures = {0};
  for (int turn = 0; turn < 2; ++turn) {
    const std::vector<Output> expected = run_together(plain, jobs);
    ASSERT_TRUE(std::ranges::equal(run_together(guessing, jobs), expected, same_answer));
    // The next turn reads what the drafts have left in the cache.
    for (std::size_t i = 0; i < jobs.size(); ++i) {
      Request& request = jobs[i].request;
      std::ranges::copy(expected[i].token_ids, std::back_inserter(request.prompt_token_ids));
      request.sampling.max_tokens = 4;
      jobs[i].pictures.clear();
    }
  }
  const EngineStats stats = guessing.stats();
  EXPECT_GT(stats.num_accepted_tokens_per_position[0], 0);
  EXPECT_LT(stats.num_accepted_tokens_per_position[0], stats.num_drafts);
}

INSTANTIATE_TEST_SUITE_P(Of, FamilyInvariance, ::testing::ValuesIn(kFamilyScenes),
                         [](const auto& scene) { return name_of(scene.param); });

INSTANTIATE_TEST_SUITE_P(On, Invariance, ::testing::ValuesIn(backend_names()),
                         [](const auto& backend) { return backend.param; });

}  // namespace
}  // namespace graft::test
