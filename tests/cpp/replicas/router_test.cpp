#include "replicas/router.h"

#include <gmock/gmock.h>

#include <numeric>
#include <random>

#include "replicas/copies.h"

namespace graft::test {
namespace {

constexpr RouterLimits kTwoReplicas{.num_replicas = 2, .num_remembered_blocks = 4096};

// Prompts of one topic begin alike.
Request about(int topic, int length) {
  Request request{std::vector<TokenId>(length), {.max_tokens = 64}};
  std::iota(request.prompt_token_ids.begin(), request.prompt_token_ids.end(), topic);
  return request;
}

Demand demand_for(const Request& request, std::uint64_t adapter = 0) {
  Demand demand = demand_of(request, 16, std::nullopt);
  demand.adapter = adapter;
  return demand;
}

TEST(Router, ABurstIsSplitEvenlyInAnyOrderOfAdapters) {
  std::mt19937 random(0);
  for (int round = 0; round < 20; ++round) {
    Router router(kTwoReplicas);
    int num_on_second = 0;
    for (int i = 0; i < 32; ++i) {
      num_on_second += router.route(demand_for(about(i, 128), 1 + random() % 8)).replica;
    }
    EXPECT_EQ(num_on_second, 16);
  }
}

TEST(Router, EqualLoadsKeepAnAdaptersRequestsTogether) {
  Router router(kTwoReplicas);
  const int first = router.route(demand_for(about(0, 128), 7)).replica;
  const int second = router.route(demand_for(about(1, 128), 8)).replica;
  EXPECT_NE(first, second);
  EXPECT_EQ(router.route(demand_for(about(2, 128), 8)).replica, second);
  EXPECT_EQ(router.route(demand_for(about(3, 128), 7)).replica, first);
}

TEST(Router, AnAdapterAvoidsAReplicaWhoseStepsHaveNoRoomForIt) {
  for (const auto max_loras : {std::optional<int>(), std::optional(1)}) {
    Router router({.num_replicas = 2, .max_loras = max_loras});
    router.route({.num_output_tokens = 300, .adapter = 1, .replica = 0});
    router.route({.num_output_tokens = 400, .adapter = 2, .replica = 1});
    EXPECT_EQ(router.route({.num_output_tokens = 64, .adapter = 2}).replica, max_loras ? 1 : 0);
  }
}

TEST(Router, AConversationStaysWithItsPrefixUntilThatReplicaIsBusy) {
  Router router(kTwoReplicas);
  router.finish(router.route(demand_for(about(0, 320))));
  const Ticket next_turn = router.route(demand_for(about(0, 400)));
  EXPECT_EQ(next_turn.replica, 0);
  EXPECT_EQ(next_turn.num_prompt_tokens, 80);
  Ticket busy = router.route({.num_prompt_tokens = 5000, .replica = 0});
  EXPECT_EQ(router.route(demand_for(about(0, 420))).replica, 1);
  router.finish_prompt(busy);
  EXPECT_EQ(router.route(demand_for(about(0, 420))).replica, 0);
}

TEST(Router, APrefixCountsOnlyWhereTheCacheCouldGiveIt) {
  const auto uncached_after_first = [](const Request& request, bool forgets = false) {
    Router router({.num_remembered_blocks = 4096});
    router.route(demand_for(about(0, 320)));
    if (forgets) router.forget_prefixes();
    return router.route(demand_for(request)).num_prompt_tokens;
  };
  Request salted = about(0, 320);
  salted.cache_salt = "other";
  Request scored = about(0, 320);
  scored.sampling.prompt_logprobs = 0;
  Request edited = about(0, 320);
  edited.prompt_token_ids[40] = 0;
  EXPECT_EQ(uncached_after_first(about(0, 320)), 0);
  EXPECT_EQ(uncached_after_first(about(0, 320), true), 320);
  EXPECT_EQ(uncached_after_first(salted), 320);
  EXPECT_EQ(uncached_after_first(scored), 320);
  EXPECT_EQ(uncached_after_first(edited), 320 - 32);
}

TEST(Router, OldPrefixesGiveWayToNewOnes) {
  Router router({.num_remembered_blocks = 64});
  for (int topic = 0; topic < 100; ++topic) router.route(demand_for(about(topic, 160)));
  EXPECT_EQ(router.route(demand_for(about(99, 160))).num_prompt_tokens, 0);
  EXPECT_EQ(router.route(demand_for(about(0, 160))).num_prompt_tokens, 160);
}

TEST(Router, AWishIsHonouredOnlyForAReplicaThatIsUp) {
  Router router({.num_replicas = 3});
  EXPECT_EQ(router.route({.num_output_tokens = 999, .replica = 2}).replica, 2);
  EXPECT_EQ(router.route({.replica = 2}).replica, 2);
  router.remove(0);
  for (const int wish : {0, -1, 3}) EXPECT_EQ(router.route({.replica = wish}).replica, 1);
}

}  // namespace
}  // namespace graft::test
