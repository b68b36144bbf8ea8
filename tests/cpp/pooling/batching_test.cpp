// A pooling request's values are the same to the last bit, whatever else the engine does.

#include "engine/overlap/rig.h"
#include "pooling/pooling_cases.h"

namespace graft::test {
namespace {

struct Mixture {
  const char* name;                                // of a PoolingCase
  std::vector<std::pair<const char*, Task>> uses;  // an adapter or "", and a task
  const char* quantization = "";
};

const std::map<std::string, Mixture>& mixtures() {
  constexpr const char* kLabels = "pooling/adapters/two-labels";
  constexpr const char* kTags = "pooling/adapters/five-tags";
  static const std::map<std::string, Mixture> kAll = {
      {"causal",
       {"all modes",
        {{"", Task::kEmbed},
         {"", Task::kTokenEmbed},
         {"adapters/qwen3-r4", Task::kEmbed},
         {kLabels, Task::kClassify},
         {kTags, Task::kTokenClassify}}}},
      {"generating",
       {"two-labels on lm",
        {{"", Task::kGenerate}, {kLabels, Task::kClassify}, {kTags, Task::kTokenClassify}}}},
      {"bidirectional",
       {"embeddinggemma",
        {{"", Task::kEmbed},
         {"", Task::kTokenEmbed},
         {"pooling/adapters/same-modules", Task::kEmbed},
         {"pooling/adapters/own-modules", Task::kEmbed}},
        "int8"}},
      {"recurrent", {"qwen3.5-awq sequences", {{"", Task::kClassify}, {"", Task::kTokenClassify}}}},
      {"reranker",
       {"reranker alone",
        {{"", Task::kClassify}, {"adapters/llama-head", Task::kClassify}},
        "int4"}},
  };
  return kAll;
}

// Half of the inputs share their start, and one is longer than any step.
std::vector<Job> mixed_jobs(const Mixture& mixture) {
  std::vector<Job> jobs;
  for (const int length : {37, 1, 70, 5, 18, 33, 2, 50, 17, 9, 40}) {
    const auto index = static_cast<int>(jobs.size());
    const auto& [adapter, task] = mixture.uses[index % mixture.uses.size()];
    Job& job = jobs.emplace_back(
        Job{make_request(length, 3, index % 2), *adapter == 0 ? "" : fixture(adapter)});
    job.request.task = task;
    job.request.pooling.num_skipped_tokens = index % 3 == 2 ? length / 2 : 0;
  }
  return jobs;
}

void expect_same_values(const std::vector<Output>& outputs, const std::vector<Output>& expected) {
  for (std::size_t i = 0; i < expected.size(); ++i) {
    EXPECT_FALSE(expected[i].values.empty() && expected[i].token_ids.empty()) << expected[i].error;
    EXPECT_EQ(outputs[i].values, expected[i].values) << "input " << i;
    EXPECT_EQ(outputs[i].logprobs, expected[i].logprobs) << "input " << i;
  }
}

class PoolingInvariance : public ::testing::TestWithParam<std::string> {
 protected:
  PoolingInvariance() {
    options_.quantization = mixture_.quantization;
    options_.max_model_len = 96;
    EngineOptions cold = options_;
    cold.enable_prefix_caching = false;
    Engine engine(cold);
    for (const Job& job : jobs_) alone_.push_back(run_together(engine, {job}).front());
  }

  const Mixture& mixture_ = mixtures().at(GetParam());
  PoolingCase case_{mixture_.name};
  EngineOptions options_ = case_.options();
  std::vector<Job> jobs_ = mixed_jobs(mixture_);
  std::vector<Output> alone_;
};

TEST_P(PoolingInvariance, InAnyBatchAndFromThePrefixCache) {
  for (const int step_tokens : {13, 64}) {
    options_.max_num_batched_tokens = step_tokens;
    options_.num_threads = step_tokens % 3 + 1;
    Engine engine(options_);
    expect_same_values(run_together(engine, jobs_), alone_);
    expect_same_values(run_together(engine, jobs_), alone_);
    EXPECT_EQ(engine.stats().num_used_blocks, 0);
  }
}

TEST_P(PoolingInvariance, WhenStepsOverlapAndASleepInterrupts) {
  options_.max_num_batched_tokens = 24;
  options_.device = "cpu";
  const std::vector<Output> alone = [&] {
    std::vector<Output> outputs;
    outputs.reserve(jobs_.size());
    Rig rig(options_, false);
    for (const Job& job : jobs_) outputs.push_back(rig.run({job}).front());
    return outputs;
  }();
  Rig rig(options_);
  rig.engine().submit(requests_of(rig.engine(), jobs_), ids_from(1, jobs_.size()));
  rig.wait_for(2);
  rig.engine().set_activity(Activity::kAsleep);
  rig.engine().set_activity(Activity::kRunning);
  std::vector<Output> outputs;
  for (RequestId id = 1; id <= jobs_.size(); ++id) outputs.push_back(rig.wait_for(id));
  expect_same_values(outputs, alone);
}

INSTANTIATE_TEST_SUITE_P(Of, PoolingInvariance,
                         ::testing::Values("causal", "generating", "bidirectional", "recurrent",
                                           "reranker"),
                         as_test_name);

TEST(PoolingSteps, ARerankersInputsShareTheirPrefix) {
  const PoolingCase one("reranker alone");
  Engine engine(one.options());
  std::vector<Request> requests(4, pooling_request(Task::kClassify, 36));
  for (int i = 0; i < 4; ++i) requests[i].prompt_token_ids[33] = i;
  const std::vector<Output> outputs = engine.generate(requests);
  EXPECT_EQ(outputs.back().num_cached_tokens, 32);
  EXPECT_EQ(engine.stats().num_computed_tokens, 36U + 3 * 4);
}

TEST(PoolingSteps, ANonFiniteInputFailsAlone) {
  for (const char* name : {"all modes", "embeddinggemma"}) {
    const PoolingCase one(name);
    Engine engine(one.options());
    const bool is_gemma = engine.info().pooling.is_bidirectional;
    const TempFolder huge(is_gemma ? "pooling/adapters/own-modules" : "adapters/qwen3-r4");
    huge.edit_tensors("adapter_model.safetensors", [](std::vector<StoredTensor>& tensors) {
      for (StoredTensor& tensor : tensors) {
        tensor = make_tensor(tensor.name, DType::kF32, tensor.shape,
                             std::vector(tensor.num_elements(), 1e30F));
      }
    });
    Request bad = one.request();
    bad.adapter = engine.load_adapter(huge.path());
    const std::vector<Output> outputs = engine.generate({one.request(), bad, one.request()});
    EXPECT_EQ(outputs[1].finish_reason, FinishReason::kError);
    EXPECT_THAT(outputs[1].error, ::testing::HasSubstr("NaN"));
    const Output alone = run_cold(one.options(), one.request());
    expect_same_values({outputs[0], outputs[2]}, {alone, alone});
  }
}

TEST(PoolingSteps, WholeInputsWaitThroughAPauseAndCanBeAborted) {
  const PoolingCase one("embeddinggemma");
  Engine engine(one.options());
  engine.pause();
  const std::vector<RequestId> ids = engine.submit({one.request(), one.request(), one.request()});
  const auto next = [&] { return engine.poll(std::chrono::minutes(1)); };
  engine.abort(ids[1]);
  EXPECT_EQ(next().at(0).finish_reason, FinishReason::kAbort);
  EXPECT_EQ(engine.stats().num_waiting, 2);
  engine.resume();
  const std::vector<Output> outputs = next();
  ASSERT_EQ(outputs.size(), 2U);
  EXPECT_EQ(outputs[1].values.size(), 16U);
  EXPECT_EQ(engine.stats().num_steps, 1U);
  engine.pause();
  engine.submit({one.request()});
  engine.stop();
  EXPECT_EQ(next().at(0).finish_reason, FinishReason::kAbort);
}

TEST(PoolingSteps, AStepOfWholeInputsThatRunsOutOfMemoryFailsOnlyThose) {
  const PoolingCase one("embeddinggemma");
  EngineOptions options = one.options();
  options.max_num_seqs = 1;
  Rig rig(options);
  rig.device.before_op = [has_failed = false](int submission) mutable {
    if (submission == 2 && !std::exchange(has_failed, true)) throw std::bad_alloc();
  };
  const std::vector<Output> outputs = rig.run(std::vector<Job>(3, {one.request()}));
  EXPECT_THAT(outputs[1].error, ::testing::HasSubstr("out of memory"));
  expect_same_values({outputs[2]}, {outputs[0]});
}

}  // namespace
}  // namespace graft::test
