#include <algorithm>

#include "engine/overlap/rig.h"

namespace graft::test {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::SizeIs;

// Stops the engine, so that nothing more is recorded.
const FakeDevice& records_of(Rig& rig) {
  rig.engine().stop();
  return rig.device;
}

std::ptrdiff_t count_waits(Rig& rig) {
  return std::ranges::count_if(records_of(rig).events,
                               [](const std::string& event) { return event.starts_with("wait"); });
}

TEST(Overlap, TheNextStepIsQueuedBeforeTheWaitAndNoneGoesBeyondTheLength) {
  Rig rig(options_for("llama"));
  rig.run({{make_request(5, 3)}, {make_request(7, 2, 1)}});
  EXPECT_THAT(records_of(rig).events,
              ElementsAre("submit 1", "submit 2", "wait 1", "submit 3", "wait 2", "wait 3"));
  EXPECT_EQ(rig.engine().stats().num_computed_tokens, (5 + 2) + (7 + 1));
}

TEST(Overlap, AStepWaitsOnceForAllSlicesOfLogitsAndForAClassifier) {
  EngineOptions options = options_for("llama");
  options.max_num_batched_tokens = 512;
  Job scored{make_request(200, 1)};
  scored.request.sampling.prompt_logprobs = 1;
  Job classified{make_request(9, 1), fixture("peft/classifier")};
  classified.request.classify = true;
  Rig rig(options);
  const std::vector<Output> outputs = rig.run({scored, classified});
  EXPECT_TRUE(same_answer(outputs[0], answer_alone(options, scored)));
  EXPECT_THAT(outputs[1].label_logits, ::testing::Not(IsEmpty()));
  EXPECT_EQ(outputs[1].label_logits, answer_alone(options, classified).label_logits);
  EXPECT_THAT(records_of(rig).events, ElementsAre("submit 1", "wait 1"));
  EXPECT_EQ(std::ranges::count(rig.device.submissions[0], "sample"), 2);
}

TEST(Overlap, NeitherATowerNorHeldLogitsComeToTheHost) {
  Job job{make_request(6, 4), {}, {0, 1}};
  job.request.is_constrained = true;
  Rig rig(options_for("qwen3.5"));
  EXPECT_TRUE(same_answer(rig.run({job})[0], answer_alone(options_for("qwen3.5"), job)));
  EXPECT_EQ(count_waits(rig), 4);
  for (const auto& ops : rig.device.submissions) EXPECT_EQ(std::ranges::count(ops, "read"), 0);
}

TEST(Overlap, EightAdaptersTakeTheSameOpsAsOne) {
  for (const auto& [model, folder] : {std::pair("llama-awq", "llama-r8"),
                                      {"qwen3.5-moe", "qwen3.5-moe-all"},
                                      {"llama4", "llama4-all"},
                                      {"gemma4-moe", "gemma4-moe-all"}}) {
    const auto ops_with = [&](int num_adapters) {
      Rig rig(options_for(model));
      std::vector<Request> requests(8, make_request(3, 2));
      for (int i = 0; i < 8; ++i) {
        requests[i].adapter = i < num_adapters
                                  ? rig.engine().load_adapter(fixture("adapters") / folder, nullptr)
                                  : requests[0].adapter;
      }
      rig.engine().submit(requests, ids_from(1, requests.size()));
      for (RequestId id = 1; id <= 8; ++id) rig.wait_for(id);
      return records_of(rig).submissions;
    };
    const auto with_one = ops_with(1);
    EXPECT_THAT(with_one, SizeIs(2)) << model;
    EXPECT_EQ(ops_with(8), with_one) << model;
  }
}

TEST(Overlap, AnAdapterWithItsOwnTokenRowsWaitsForEachToken) {
  const Job job{make_request(5, 3), fixture("peft/tokens")};
  Rig rig(options_for("llama"));
  EXPECT_TRUE(same_answer(rig.run({job})[0], answer_alone(options_for("llama"), job)));
  EXPECT_THAT(records_of(rig).events,
              ElementsAre("submit 1", "wait 1", "submit 2", "wait 2", "submit 3", "wait 3"));
}

TEST(Overlap, AStepWithMoreTokensThanSlotsIsAwaited) {
  constexpr int kCount = kNumTokenSlots / 2 + 1;
  EngineOptions options = options_for("llama");
  options.max_model_len = 16;
  options.max_num_seqs = options.max_num_batched_tokens = kCount;
  options.kv_cache_memory_bytes = 64 << 20;
  Job job{make_request(1, 2)};
  job.request.sampling.logprobs.reset();
  Rig rig(options);
  EXPECT_TRUE(same_answer(rig.run(std::vector(kCount, job)).back(), answer_alone(options, job)));
  EXPECT_THAT(records_of(rig).events, ElementsAre("submit 1", "wait 1", "submit 2", "wait 2"));
}

TEST(Overlap, BlocksAndSnapshotsOfAnOutputAreHitsForTheNextTurn) {
  for (const char* model : {"llama", "qwen3.5-text", "gemma3-text"}) {
    Rig rig(options_for(model));
    Job job{make_request(20, 30)};
    std::ranges::copy(rig.run({job})[0].token_ids,
                      std::back_inserter(job.request.prompt_token_ids));
    const Output next_turn = rig.run({job})[0];
    EXPECT_EQ(next_turn.num_cached_tokens, 48) << model;
    EXPECT_TRUE(same_answer(next_turn, answer_alone(options_for(model), job))) << model;
  }
}

TEST(Overlap, ANanLeavesNothingForARequestThatStartedBeforeItWasSeen) {
  for (const char* model : {"llama", "qwen3.5-text"}) {
    for (const bool is_aborted : {false, true}) {
      const Job job{make_request(40, 3)};
      Rig rig(options_for(model));
      rig.device.spoiled_submission = 1;
      rig.device.on_submit = [&](int submission) {
        if (submission != 1) return;
        if (is_aborted) rig.engine().abort(1);
        rig.engine().submit({job.request}, ids_from(100, 1));
      };
      const Output spoiled = rig.run({job})[0];
      EXPECT_EQ(spoiled.finish_reason, is_aborted ? FinishReason::kAbort : FinishReason::kError);
      EXPECT_THAT(spoiled.token_ids, IsEmpty());
      const Output expected = answer_alone(options_for(model), job);
      EXPECT_TRUE(same_answer(rig.wait_for(100), expected)) << model;
      EXPECT_TRUE(same_answer(rig.run({job})[0], expected)) << model;
    }
  }
}

TEST(Overlap, ARequestThatCopiedABlockIsTriedAgainAfterANan) {
  Rig rig(options_for("llama"));
  rig.device.spoiled_submission = 2;
  rig.run({{make_request(40, 1)}});
  const Job job{make_request(25, 4)};
  EXPECT_TRUE(same_answer(rig.run({job})[0], answer_alone(options_for("llama"), job)));
}

class FailingDevice : public ::testing::TestWithParam<bool> {};

TEST_P(FailingDevice, StopsTheEngineAndDeliversNoTokenOfTheFailedStep) {
  EngineOptions options = options_for("llama");
  options.max_num_seqs = 1;
  Rig rig(options);
  const bool fails_in_wait = GetParam();
  (fails_in_wait ? rig.device.on_wait : rig.device.on_submit) = [](int submission) {
    if (submission == 3) throw std::runtime_error("the card fell off the bus");
  };
  const std::vector<Output> outputs = rig.run({{make_request(5, 9)}, {make_request(5, 9, 1)}});
  for (const Output& output : outputs) {
    EXPECT_EQ(output.finish_reason, FinishReason::kError);
    EXPECT_THAT(output.error, HasSubstr("fell off the bus"));
  }
  // A failed submission also loses the previous step, whose results have not been awaited yet.
  EXPECT_THAT(outputs[0].token_ids, SizeIs(fails_in_wait ? 2 : 1));
  EXPECT_THAT(outputs[1].token_ids, IsEmpty());
  EXPECT_THAT(rig.engine().failure(), ::testing::Optional(HasSubstr("fell off the bus")));
  EXPECT_THROW(rig.run({{make_request(5, 1)}}), EngineStoppedError);
}

INSTANTIATE_TEST_SUITE_P(Overlap, FailingDevice, ::testing::Bool());

struct FullDevice : std::bad_alloc {
  [[nodiscard]] const char* what() const noexcept override { return "9 GiB more was needed"; }
};

TEST(Overlap, AStepThatRunsOutOfMemoryFailsItsOwnRequestsOnly) {
  Rig rig(options_for("llama"));
  int num_ops = 0;
  rig.device.before_op = [&](int submission) {
    if (submission == 3 && ++num_ops == 5) throw FullDevice();
  };
  // The failed step would have completed the second request's first block.
  const Job ended{make_request(5, 2, 1)};
  Job failed{make_request(14, 9)};
  const std::vector<Output> outputs = rig.run({ended, failed});
  EXPECT_TRUE(same_answer(outputs[0], answer_alone(options_for("llama"), ended)));
  EXPECT_THAT(outputs[1].token_ids, SizeIs(2));
  EXPECT_THAT(outputs[1].error, AllOf(HasSubstr("out of memory: 9 GiB more was needed"),
                                      HasSubstr("--gpu-memory-utilization")));

  std::ranges::copy(outputs[1].token_ids, std::back_inserter(failed.request.prompt_token_ids));
  failed.request.prompt_token_ids.push_back(7);
  EXPECT_TRUE(same_answer(rig.run({failed})[0], answer_alone(options_for("llama"), failed)));
}

}  // namespace
}  // namespace graft::test
