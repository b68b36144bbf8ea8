#include "engine/speculation/draft_policy.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

namespace graft::test {
namespace {

// A machine and a workload. Costs are in plain decode steps, of which each takes 20 ms.
struct World {
  double acceptance = 0.7;
  double pass_cost = 0.1;
  double row_cost = 0.1;
  double prefill_cost = 0.1;  // of the target, per token; the network's is pass_cost times this
  int prompt_length = 60;
  int answer_length = 200;
  double noise = 0.0;
  DraftPolicy::Kind kind = 0;
};

// Serves one request at a time as the engine would, and keeps the time.
class Simulation {
 public:
  // Returns the time that plain decoding would take over the time taken.
  double serve(const World& world, int num_requests) {
    seconds_ = 0;
    num_drafts = num_draft_tokens = 0;
    for (int i = 0; i < num_requests; ++i) serve_one(world);
    const double plain_cost = world.prompt_length * world.prefill_cost + world.answer_length;
    return num_requests * plain_cost * kStepSeconds / seconds_;
  }

  // Its first guesses flatter the network.
  DraftPolicy policy{5, 0.05, 16};
  int num_drafts = 0;
  int num_draft_tokens = 0;

 private:
  static constexpr double kStepSeconds = 0.02;

  double uniform() { return static_cast<double>(random_()) / std::mt19937::max(); }

  double spend(const World& world, double cost) {
    const double seconds = cost * kStepSeconds * (1 + world.noise * (2 * uniform() - 1));
    seconds_ += seconds;
    return seconds;
  }

  void serve_one(const World& world) {
    policy.record_step(
        {1, world.prompt_length, 0, spend(world, world.prompt_length * world.prefill_cost)});
    int num_behind = world.prompt_length;
    for (int num_left = world.answer_length; num_left > 0;) {
      const DraftPolicy::Candidate candidate{world.kind, num_behind > 6 ? num_behind : 0, 128};
      const DraftPolicy::Plan plan = policy.plan(1, {&candidate, 1});
      int depth = 0;
      if (!plan.chosen.empty() && num_left > 1) {
        if (candidate.num_behind > 0) {
          const double cost = world.pass_cost * std::max(1.0, num_behind * world.prefill_cost);
          policy.record_catch_up(num_behind, spend(world, cost));
        }
        num_behind = 0;
        depth = 1;
        while (depth < std::min(plan.max_depth, num_left - 1) &&
               policy.pays_to_go_on(plan, std::pow(policy.acceptance(world.kind), depth + 1), 1)) {
          ++depth;
        }
        policy.record_passes(1, depth, spend(world, depth * world.pass_cost));
        ++num_drafts;
        num_draft_tokens += depth;
      } else {
        ++num_behind;
      }
      for (int i = 0; i < depth; ++i) {
        const bool is_accepted = uniform() < world.acceptance;
        policy.record_token(world.kind, 0.5, is_accepted);
        if (!is_accepted) break;
        --num_left;
      }
      --num_left;
      policy.record_step({1, 1 + depth, depth, spend(world, 1 + depth * world.row_cost)});
    }
  }

  std::mt19937 random_{1};  // NOLINT(cert-msc32-c,cert-msc51-cpp,bugprone-random-generator-seed)
  double seconds_ = 0.0;
};

// The speedup of the best fixed depth, with prefill left out.
double best_speedup(const World& world) {
  double best = 1;
  double yield = 1;
  for (int depth = 1; depth <= 5; ++depth) {
    yield += std::pow(world.acceptance, depth);
    best = std::max(best, yield / (1 + depth * (world.pass_cost + world.row_cost)));
  }
  return best;
}

TEST(DraftPolicy, IsNeverThreePercentSlowerAndGetsMostOfWhatThereIsToGain) {
  for (const double acceptance : {0.0, 0.3, 0.5, 0.6, 0.7, 0.9}) {
    for (const double pass_cost : {0.05, 0.2, 0.4, 1.0}) {
      for (const double row_cost : {0.02, 0.2, 0.9}) {
        const World world{acceptance, pass_cost, row_cost, 0.1, 60, 200, 0.1};
        SCOPED_TRACE(::testing::Message() << acceptance << " " << pass_cost << " " << row_cost);
        EXPECT_GT(Simulation().serve(world, 20), std::max(0.97, 0.85 * best_speedup(world)));
      }
    }
  }
}

TEST(DraftPolicy, DraftsDeeperTheMoreIsAccepted) {
  const auto mean_depth = [](double acceptance) {
    Simulation simulation;
    simulation.serve({.acceptance = acceptance}, 5);
    return static_cast<double>(simulation.num_draft_tokens) / simulation.num_drafts;
  };
  EXPECT_LT(mean_depth(0.4), 1.5);
  EXPECT_GT(mean_depth(0.95), 4.5);
}

TEST(DraftPolicy, CountsTheNetworksPrefill) {
  // Decoding alone would gain a quarter.
  const World chat{.acceptance = 0.8, .pass_cost = 0.35};
  EXPECT_GT(Simulation().serve(chat, 20), 1.15);
  for (const auto& [prompt_length, answer_length] : {std::pair(4000, 100), {300, 5}}) {
    World world = chat;
    world.prompt_length = prompt_length;
    world.answer_length = answer_length;
    Simulation simulation;
    simulation.serve(chat, 2);
    EXPECT_GT(simulation.serve(world, 200), 0.97) << prompt_length;
  }
}

TEST(DraftPolicy, ProbesRarelyAndComesBackWhenDraftsImprove) {
  Simulation simulation;
  simulation.serve({.acceptance = 0.0, .pass_cost = 0.3}, 5);
  simulation.serve({.acceptance = 0.0, .pass_cost = 0.3}, 20);
  EXPECT_GT(simulation.num_drafts, 0);
  EXPECT_LT(simulation.num_drafts, 20 * 200 / 25);
  simulation.serve({.acceptance = 0.95, .pass_cost = 0.3}, 20);
  EXPECT_GT(simulation.serve({.acceptance = 0.95, .pass_cost = 0.3}, 5), 1.4);
}

TEST(DraftPolicy, DraftsOnlyForTheAdaptersThatAccept) {
  Simulation simulation;
  for (int round = 0; round < 3; ++round) {
    simulation.serve({.acceptance = 0.9, .kind = 1}, 1);
    simulation.serve({.acceptance = 0.0, .kind = 2}, 1);
  }
  for (int step = 0; step < 3; ++step) simulation.policy.record_step({2, 2, 0, 0.02});
  simulation.policy.charge(1e3);  // so that nothing is probed
  const std::array<DraftPolicy::Candidate, 2> both = {{{2, 0, 100}, {1, 0, 100}}};
  EXPECT_EQ(simulation.policy.plan(2, both).chosen, std::vector{1});
}

TEST(DraftPolicy, StopsWhenTheBatchIsBoundByArithmetic) {
  DraftPolicy policy(5, 0.1, 4);
  const std::vector<DraftPolicy::Candidate> candidates(32, {0, 0, 100});
  for (const int num_sequences : {1, 32}) {
    EXPECT_TRUE(
        policy.plan(num_sequences, std::span(candidates).first(num_sequences)).chosen.empty())
        << "no plain step has been timed";
    for (int step = 0; step < 3; ++step)
      policy.record_step({num_sequences, num_sequences, 0, 0.02});
  }
  EXPECT_EQ(policy.plan(1, std::span(candidates).first(1)).chosen.size(), 1);
  EXPECT_TRUE(policy.plan(32, candidates).chosen.empty());
}

}  // namespace
}  // namespace graft::test
