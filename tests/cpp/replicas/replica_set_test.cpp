#include "replicas/replica_set.h"

#include <gmock/gmock.h>

#include <random>
#include <thread>

#include "replicas/fake_core.h"
#include "support/ids.h"
#include "support/properties.h"

namespace graft::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

// A grammar that depends on the last token, and ends after `kNumMasked` tokens.
constexpr std::size_t kNumMasked = 6;
TokenMask mask_after(const std::vector<TokenId>& output) {
  if (output.size() >= kNumMasked) return {};
  return TokenMask(2, !output.empty() && output.back() % 2 == 1 ? 0x55555555 : 0xAAAAAAAA);
}

// Fake replicas behind one engine, and a client that keeps what it receives.
class Fleet {
 public:
  explicit Fleet(int count) {
    Replicas replicas(count);
    for (Replica& replica : replicas) {
      auto core = std::make_unique<FakeCore>(*replica.outbox);
      cores.push_back(core.get());
      replica.core = std::move(core);
    }
    engine = make_replica_set(std::move(replicas), {}, Digest::random(), outbox_);
  }

  std::vector<RequestId> submit(const std::vector<Request>& requests) {
    std::vector<Request> by_choice;
    for (const Request& request : requests) {
      by_choice.insert(by_choice.end(), request.num_choices, request);
    }
    const std::vector<RequestId> ids = ids_from(next_id_, by_choice.size());
    next_id_ += ids.size();
    engine->submit(requests, ids);
    for (std::size_t i = 0; i < ids.size(); ++i) {
      requests_[ids[i]] = by_choice[i];
      requests_[ids[i]].adapter.reset();
      received[ids[i]];
      engine->allow_tokens(ids[i], mask_after({}));
    }
    return ids;
  }

  void step() {
    for (FakeCore* core : cores) core->step();
    for (Output& output : outbox_.take(std::chrono::milliseconds(1))) {
      Output& all = received.at(output.request_id);
      EXPECT_FALSE(all.finish_reason) << "an output came after the last";
      std::ranges::copy(output.token_ids, std::back_inserter(all.token_ids));
      std::ranges::copy(output.logprobs, std::back_inserter(all.logprobs));
      std::ranges::copy(output.prompt_logprobs, std::back_inserter(all.prompt_logprobs));
      all.finish_reason = output.finish_reason;
      all.error = output.error;
      engine->allow_tokens(output.request_id, mask_after(all.token_ids));
    }
  }

  template <class Condition>
  void step_until(const Condition& condition) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
    while (!condition()) {
      if (std::chrono::steady_clock::now() > deadline) throw std::runtime_error("it is stuck");
      step();
    }
  }

  void finish() {
    step_until([&] {
      return std::ranges::all_of(received, [](auto& one) { return !!one.second.finish_reason; });
    });
  }

  void wait_for_tokens(RequestId id, std::size_t count) {
    step_until([&] { return received[id].token_ids.size() >= count; });
  }

  // What one engine that never fails would give.
  [[nodiscard]] std::vector<TokenId> expected(RequestId id) const {
    const Request& request = requests_.at(id);
    std::vector<TokenId> all = request.prompt_token_ids;
    std::vector<TokenId> output;
    while (std::ssize(output) < request.sampling.max_tokens) {
      output.push_back(
          fake_token(id, all, request.is_constrained ? mask_after(output) : TokenMask()));
      all.push_back(output.back());
    }
    return output;
  }

 private:
  Outbox outbox_;
  RequestId next_id_ = 1;
  std::map<RequestId, Request> requests_;

 public:
  std::vector<FakeCore*> cores;
  std::unique_ptr<EngineCore> engine;
  std::map<RequestId, Output> received;
};

// The constraint makes it wait for the client at first, so it cannot end before the test acts.
Request long_request_on(int replica) {
  return {.prompt_token_ids = {1, 2},
          .sampling = {.max_tokens = 200},
          .is_constrained = true,
          .replica = replica};
}

TEST(ReplicaSet, WhateverIsLostEachChoiceGetsItsOwnTokensOnceAndOneEnd) {
  check_property(30, [] {
    std::mt19937 random(*between(0, 1 << 30));
    const auto below = [&](int count) { return static_cast<int>(random() % count); };
    Fleet fleet(2 + below(3));
    const int num_kills = below(static_cast<int>(fleet.cores.size()) + 1);
    std::vector<int> kill_turns(num_kills);
    for (int& turn : kill_turns) turn = below(30);
    std::vector<RequestId> aborted;
    for (int turn = 0; turn < 30; ++turn) {
      std::vector<Request> requests(below(4));
      for (Request& request : requests) {
        request = {.prompt_token_ids = std::vector<TokenId>(1 + below(40), below(3)),
                   .sampling = {.max_tokens = 1 + below(12)},
                   .is_constrained = below(3) == 0,
                   .num_choices = 1 + below(3)};
      }
      try {
        fleet.submit(requests);
      } catch (const EngineStoppedError&) {
        RC_ASSERT(num_kills > 1);
      }
      if (below(3) == 0) fleet.engine->abort(aborted.emplace_back(1 + below(3 * turn + 1)));
      fleet.step();
      for (int victim = 0; victim < num_kills; ++victim) {
        if (kill_turns[victim] == turn) fleet.cores[victim]->die();
      }
    }
    fleet.finish();

    for (const auto& [id, output] : fleet.received) {
      std::vector<TokenId> expected = fleet.expected(id);
      if (output.finish_reason == FinishReason::kAbort)
        RC_ASSERT(std::ranges::count(aborted, id) > 0);
      if (output.finish_reason == FinishReason::kError) RC_ASSERT(num_kills > 1);
      if (output.finish_reason != FinishReason::kLength) expected.resize(output.token_ids.size());
      RC_ASSERT(output.token_ids == expected);
      RC_ASSERT(output.logprobs.size() == expected.size());
      RC_ASSERT(output.prompt_logprobs.size() == std::min<std::size_t>(expected.size(), 1));
    }
    fleet.step_until([&] {
      return std::ranges::all_of(fleet.cores,
                                 [](auto* core) { return core->stats().num_running == 0; });
    });
  });
}

TEST(ReplicaSet, ARequestMovesOnceAndTheThirdReplicaGoesOn) {
  Fleet fleet(3);
  const RequestId id = fleet.submit({long_request_on(0)}).front();
  fleet.wait_for_tokens(id, 2);
  fleet.cores[0]->die();
  fleet.wait_for_tokens(id, 4);
  fleet.cores[fleet.cores[1]->stats().num_running > 0 ? 1 : 2]->die();
  const RequestId other = fleet.submit({long_request_on(0)}).front();
  fleet.finish();
  EXPECT_THAT(fleet.received[id].error, HasSubstr("no third is tried"));
  EXPECT_EQ(fleet.received[other].token_ids, fleet.expected(other));
  const EngineStats stats = fleet.engine->stats();
  EXPECT_EQ(stats.replica_failures[0], "Replica 0 is lost. A planted failure.");
  EXPECT_EQ(std::ranges::count(stats.replica_failures, ""), 1);
  EXPECT_EQ(stats.num_retried_requests, 1);
  EXPECT_FALSE(fleet.engine->failure());
}

TEST(ReplicaSet, TheRequestsOfOneThatCrashedOrHungDoNotReachTheLast) {
  for (const bool hangs : {false, true}) {
    Fleet fleet(2);
    const auto ids = fleet.submit({long_request_on(0), long_request_on(1)});
    if (hangs) {
      fleet.cores[0]->step_seconds = 1000;
      fleet.step_until([&] { return fleet.cores[0]->failure().has_value(); });
      fleet.cores[1]->step_seconds = 1000;
    } else {
      fleet.cores[0]->die(true);
    }
    fleet.finish();
    EXPECT_THAT(fleet.received[ids[0]].error, HasSubstr("none is tried on the last"));
    EXPECT_EQ(fleet.received[ids[1]].token_ids, fleet.expected(ids[1]));
    EXPECT_FALSE(fleet.engine->failure());
  }
}

TEST(ReplicaSet, ARequestThatCrashesAReplicaOnArrivalIsRefused) {
  Fleet fleet(2);
  for (FakeCore* core : fleet.cores) core->before_submit = [core] { core->die(true); };
  EXPECT_THROW(fleet.submit({long_request_on(1)}), EngineStoppedError);
  EXPECT_FALSE(fleet.cores[0]->failure());
}

TEST(ReplicaSet, WithNoneLeftRequestsAndTheEngineFail) {
  Fleet fleet(2);
  const RequestId id = fleet.submit({long_request_on(0)}).front();
  for (FakeCore* core : fleet.cores) core->die();
  fleet.finish();
  EXPECT_EQ(fleet.received[id].finish_reason, FinishReason::kError);
  EXPECT_THAT(fleet.engine->failure().value_or(""), HasSubstr("No other replica is left"));
  EXPECT_THROW(fleet.submit({long_request_on(0)}), EngineStoppedError);
  EXPECT_THROW(fleet.engine->load_adapter("a", nullptr), EngineStoppedError);
}

TEST(ReplicaSet, AReplicaThatContradictsDeliveredTokensFailsTheRequest) {
  Fleet fleet(2);
  fleet.cores[1]->token_offset = 1;
  Request request = long_request_on(0);
  request.sampling.max_tokens = 1 << 30;
  const RequestId id = fleet.submit({request}).front();
  fleet.wait_for_tokens(id, kNumMasked + 10);
  fleet.cores[0]->die();
  fleet.finish();
  EXPECT_THAT(fleet.received[id].error, HasSubstr("gave other tokens"));
  fleet.step_until([&] { return fleet.engine->stats().num_running == 0; });
}

TEST(ReplicaSet, ASubmissionThatOneReplicaRefusesRunsNowhere) {
  Fleet fleet(2);
  fleet.cores[1]->before_submit = [&] {
    fleet.cores[0]->step();
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  };
  EXPECT_THROW(fleet.submit({{.prompt_token_ids = {1}, .replica = 0}, {.replica = 1}}),
               RequestError);
  EXPECT_EQ(fleet.engine->stats().num_running, 0);
  EXPECT_NO_THROW(fleet.step());  // it would on an output for an unknown id
}

TEST(ReplicaSet, AnAdapterLoadsOnAllThatAreUpOrOnNone) {
  Fleet fleet(3);
  for (FakeCore* core : fleet.cores) core->files = {{"same", "1"}, {"odd", "2"}, {"rare", "3"}};
  fleet.cores[2]->files = {{"same", "1"}, {"odd", "4"}};
  EXPECT_THAT([&] { fleet.engine->load_adapter("rare", nullptr); },
              ThrowsMessage<AdapterError>("Replica 2: no such folder"));
  EXPECT_THAT([&] { fleet.engine->load_adapter("odd", nullptr); },
              ThrowsMessage<AdapterError>(HasSubstr("Replica 2: odd holds another adapter")));
  const auto counts = [&] {
    std::vector<int> each(fleet.cores.size());
    std::ranges::transform(fleet.cores, each.begin(),
                           [](auto* core) { return +core->num_adapters; });
    return each;
  };
  EXPECT_THAT(counts(), ElementsAre(0, 0, 0));

  fleet.cores[0]->die();
  auto adapter = fleet.engine->load_adapter("same", nullptr);
  EXPECT_EQ(adapter->info().digest, "1");
  EXPECT_THAT(counts(), ElementsAre(0, 1, 1));
  EXPECT_THROW(Fleet(2).submit({{.prompt_token_ids = {1}, .adapter = adapter}}), RequestError);
  fleet.submit({{.prompt_token_ids = {1}, .adapter = std::move(adapter)}});
  EXPECT_THAT(counts(), ElementsAre(0, 1, 1));
  fleet.finish();
  fleet.step_until([&] { return counts() == std::vector{0, 0, 0}; });
}

TEST(ReplicaSet, AllSleepOnIfOneCannotWake) {
  Fleet fleet(2);
  fleet.engine->set_activity(Activity::kAsleep);
  fleet.cores[1]->can_wake = false;
  EXPECT_THROW(fleet.engine->set_activity(Activity::kRunning), OptionError);
  EXPECT_EQ(fleet.cores[0]->activity, Activity::kAsleep);
}

TEST(ReplicaSet, StoppingAbortsOpenRequestsAndLosesNoReplica) {
  Fleet fleet(2);
  const auto ids = fleet.submit({long_request_on(0), long_request_on(1)});
  fleet.engine->stop();
  fleet.finish();
  for (const RequestId id : ids) EXPECT_EQ(fleet.received[id].finish_reason, FinishReason::kAbort);
  EXPECT_THAT(fleet.engine->stats().replica_failures, ElementsAre("", ""));
}

}  // namespace
}  // namespace graft::test
