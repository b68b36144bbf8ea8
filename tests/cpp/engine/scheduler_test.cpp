#include "engine/scheduler.h"

#include <gmock/gmock.h>

#include <numeric>

#include "support/properties.h"

namespace graft::test {
namespace {

using ::testing::ElementsAre;
using Span = std::tuple<RequestId, int, int>;

// Drives a scheduler with no model. A made-up cache remembers which prefix each slot was written
// for, so that any read of another sequence's state, or of none, shows.
class Driver {
 public:
  explicit Driver(const SchedulerLimits& limits) : scheduler(limits), limits_(limits) {}

  RequestId add(int prompt_length, int max_tokens, int first_token = 0) {
    auto sequence = std::make_unique<Sequence>();
    sequence->id = ++last_id_;
    sequence->tokens.resize(prompt_length);
    std::iota(sequence->tokens.begin(), sequence->tokens.end(), first_token);
    sequence->num_prompt_tokens = prompt_length;
    sequence->max_length = prompt_length + max_tokens;
    scheduler.add(std::move(sequence));
    return last_id_;
  }

  std::vector<Span> step() {
    const std::vector<Chunk> chunks = scheduler.schedule();
    std::vector<Span> spans;
    int num_tokens = 0;
    for (const Chunk& chunk : chunks) {
      spans.emplace_back(chunk.sequence->id, chunk.begin, chunk.end);
      num_tokens += chunk.end - chunk.begin;
      for_each_slot(chunk, [&](int index, Digest& slot, const Digest& prefix) {
        if (index >= chunk.begin) slot = prefix;
      });
    }
    num_computed += num_tokens;
    is_sound &=
        num_tokens <= limits_.max_num_batched_tokens && std::ssize(chunks) <= limits_.max_num_seqs;
    for (const Chunk& chunk : chunks) {
      for_each_slot(chunk,
                    [&](int, Digest& slot, const Digest& prefix) { is_sound &= slot == prefix; });
      Sequence& sequence = *chunk.sequence;
      if (chunk.end == sequence.num_tokens())
        sequence.tokens.push_back(static_cast<TokenId>(sequence.id));
      if (sequence.num_tokens() == sequence.max_length)
        finished.push_back(scheduler.remove(sequence.id)->id);
    }
    return spans;
  }

  void run() {
    while (!step().empty()) {
    }
  }

  Scheduler scheduler;
  std::vector<RequestId> finished;
  int num_computed = 0;
  bool is_sound = true;

 private:
  template <class Visit>
  void for_each_slot(const Chunk& chunk, const Visit& visit) {
    Digest prefix;
    for (int index = 0; index < chunk.end; ++index) {
      prefix.low = prefix.low * 1000003 + chunk.sequence->tokens[index] + 1;
      const BlockId block = chunk.sequence->blocks.at(index / kBlockSize);
      visit(index, slots_.at(block * kBlockSize + index % kBlockSize), prefix);
    }
  }

  SchedulerLimits limits_;
  RequestId last_id_ = 0;
  std::vector<Digest> slots_ = std::vector<Digest>(product(limits_.num_blocks, kBlockSize));
};

TEST(Scheduler, ALongPromptIsChunkedAndDoesNotHoldUpDecoding) {
  Driver driver({100, 8, 20});
  driver.add(5, 10);
  driver.add(40, 10, 1000);
  EXPECT_THAT(driver.step(), ElementsAre(Span{1, 0, 5}, Span{2, 0, 15}));
  EXPECT_THAT(driver.step(), ElementsAre(Span{1, 5, 6}, Span{2, 15, 34}));
  EXPECT_THAT(driver.step(), ElementsAre(Span{1, 6, 7}, Span{2, 34, 40}));
  EXPECT_THAT(driver.step(), ElementsAre(Span{1, 7, 8}, Span{2, 40, 41}));
}

TEST(Scheduler, RequestsThatArriveTogetherComputeTheirPrefixOnce) {
  Driver driver({100, 8, 512});
  driver.add(40, 1);
  driver.add(50, 1);
  driver.add(32, 1);
  // The last token is always computed, since its logits are needed.
  EXPECT_THAT(driver.step(), ElementsAre(Span{1, 0, 40}, Span{2, 32, 50}, Span{3, 16, 32}));
  EXPECT_TRUE(driver.is_sound);
}

TEST(Scheduler, TheCacheGivesUpTheEndOfTheOldestPrefixFirst) {
  Driver driver({7, 8, 512});
  for (const int first_token : {0, 1000, 2000}) {
    driver.add(first_token == 2000 ? 17 : 49, 1, first_token);
    driver.run();
  }
  const RequestId again = driver.add(49, 1);
  EXPECT_THAT(driver.step(), ElementsAre(Span{again, 32, 49}));
}

TEST(Scheduler, PreemptionFallsOnTheYoungestAndRecomputesLittle) {
  Driver driver({12, 8, 64, {}, false});
  for (int i = 0; i < 6; ++i) driver.add(10, 150, i * 1000);
  driver.run();
  EXPECT_THAT(driver.finished, ElementsAre(1, 2, 3, 4, 5, 6));
  EXPECT_GT(driver.scheduler.num_preemptions(), 5);
  EXPECT_LT(driver.num_computed, 2 * 6 * 160);
  EXPECT_TRUE(driver.is_sound);
}

TEST(Scheduler, AnyTrafficEndsWithEveryRequestServedAndEveryBlockBack) {
  check_property(200, [] {
    Driver driver({*between(6, 14), *between(1, 6), *between(1, 70), {}, *between(0, 3) > 0});
    std::size_t num_open = 0;
    for (int event = *between(1, 40); event > 0; --event) {
      const int kind = *between(0, 9);
      if (kind < 4) {
        driver.add(*between(1, 60), *between(1, 36), *between(0, 1));
        ++num_open;
      }
      if (kind == 4 && driver.scheduler.remove(*between(1, 10))) --num_open;
      if (kind == 5) driver.scheduler.reset_prefix_cache();
      if (kind > 5) driver.step();
    }
    driver.run();
    RC_ASSERT(driver.is_sound);
    RC_ASSERT(driver.finished.size() == num_open);
    RC_ASSERT(driver.scheduler.num_used_blocks() == 0);
  });
}

}  // namespace
}  // namespace graft::test
