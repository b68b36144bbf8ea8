#include "engine/scheduling/scheduler.h"

#include <gmock/gmock.h>

#include <functional>
#include <map>
#include <set>

#include "engine/speculation/lookup_drafter.h"
#include "support/properties.h"

namespace graft::test {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::IsEmpty;
using Span = std::tuple<RequestId, int, int>;

constexpr int kLongestImage = 40;

CacheSize full(int num_blocks) { return {{{{}, num_blocks}}, 0, 512}; }
CacheSize hybrid(int num_slots) { return {{{{}, 100}}, num_slots, 512}; }

// `length` tokens that count up from `first`, after `start`.
std::vector<TokenId> count_up(int length, int first = 0, std::vector<TokenId> start = {}) {
  for (int i = 0; i < length; ++i) start.push_back(first + i);
  return start;
}

struct NoFeatures final : OwnedTensor {
  [[nodiscard]] std::size_t size_bytes() const override { return 0; }
  [[nodiscard]] Tensor view() const override { return {}; }
};

// Drives a scheduler with no model. A fake cache records the prefix for which each position was
// written, so reading another sequence's state or unwritten state is reported as a fault.
class Driver {
 public:
  explicit Driver(const SchedulerLimits& limits, std::optional<LookupSettings> lookup = {})
      : scheduler(limits), limits_(limits) {
    if (lookup) drafter_.emplace(*lookup, /*rows_per_weight_read=*/4);
    for (const auto& group : limits.cache.groups) {
      tokens_.emplace_back(product(group.num_blocks, kBlockSize));
    }
  }

  Sequence& add(std::vector<TokenId> prompt, int max_tokens, int priority = 0) {
    auto owner = std::make_unique<Sequence>();
    Sequence& sequence = *owner;
    sequence.id = ++last_id_;
    if (!continues_submission) submission_id_ = sequence.id;
    sequence.submission_id = submission_id_;
    sequence.priority = priority;
    sequence.params = std::make_shared<SamplingParams>();
    sequence.tokens = std::move(prompt);
    sequence.num_prompt_tokens = sequence.num_tokens();
    sequence.max_length = sequence.num_tokens() + max_tokens;
    scheduler.add(std::move(owner));
    return sequence;
  }

  static void add_whole_image(Sequence& sequence, TokenRange run, std::uint64_t picture) {
    sequence.images.placed.push_back({.runs = {run}, .key = {picture}});
    sequence.images.whole.push_back(run);
    sequence.cache.keys.marks.push_back({run.begin, Digest{picture}.with_value(run.end)});
  }

  std::vector<Span> step() {
    const std::vector<Chunk> chunks = schedule();
    copy_blocks();
    check_limits(chunks);
    run_attention(chunks);
    run_recurrence(chunks);
    std::vector<Span> spans;
    for (const Chunk& chunk : chunks) {
      Sequence& sequence = *chunk.sequence;
      spans.emplace_back(sequence.id, chunk.begin, chunk.end);
      num_computed += chunk.end - chunk.begin;
      if (chunk.end < sequence.num_tokens()) continue;
      if (sequence.is_constrained) {
        sequence.holds_logits = true;
      } else {
        for (int count = verify(sequence); count > 0; --count) add_token(sequence);
      }
    }
    return spans;
  }

  // Gives every running sequence the mask and the image that it waits for.
  void supply() {
    for (Sequence* sequence : scheduler.running()) {
      PlacedImage* image = sequence->images.advance_to(sequence->num_computed);
      if (image != nullptr && !image->features) {
        image->features = std::make_shared<NoFeatures>();
        sequence->was_skipped = true;
      }
      if (std::exchange(sequence->holds_logits, false)) add_token(*sequence);
    }
  }

  // Simulates a failed step, which ends its sequences and writes nothing to the cache.
  std::size_t fail_step() {
    const std::vector<Chunk> chunks = schedule();
    copy_blocks();
    for (const Chunk& chunk : chunks) scheduler.remove(chunk.sequence->id);
    scheduler.start_over();
    return chunks.size();
  }

  void run() {
    for (int i = 0; i < 10000 && !scheduler.ids().empty(); ++i) {
      supply();
      step();
    }
    step();
    expect(scheduler.ids().empty(), "no progress");
    expect(scheduler.cache().num_held_blocks() + scheduler.cache().num_held_slots() == 0, "leak");
  }

  // Runs a request alone, and returns how much of it was cached.
  int serve(std::vector<TokenId> prompt, int max_tokens = 1) {
    add(std::move(prompt), max_tokens);
    const int first_computed = std::get<1>(step().at(0));
    run();
    return first_computed;
  }

  Scheduler scheduler;
  bool continues_submission = false;
  std::vector<RequestId> finished;
  int num_computed = 0;
  int num_accepted = 0;
  int num_rejected = 0;
  int num_copies = 0;
  std::function<TokenId(int index)> token_at = [](int /*index*/) { return 7; };
  std::set<std::string> faults;

 private:
  // Element i is a hash of the first i tokens.
  static std::vector<std::uint64_t> prefixes_of(const Sequence& sequence) {
    std::vector<std::uint64_t> prefixes = {1};
    for (int index = 0; index < sequence.num_tokens(); ++index) {
      std::uint64_t prefix = prefixes.back() * 1000003 + sequence.tokens[index] + 1;
      for (const PlacedImage& image : sequence.images.placed) {
        if (index == image.begin()) prefix += (image.key.low + 1) << 32;
      }
      prefixes.push_back(prefix);
    }
    return prefixes;
  }

  std::vector<Chunk> schedule() {
    std::vector<Chunk> chunks = scheduler.schedule();
    if (!drafter_) return chunks;
    const Drafts drafts = drafter_->propose(chunks, scheduler.spare_tokens(chunks));
    for (std::size_t i = 0; i < chunks.size(); ++i) scheduler.add_draft(chunks[i], drafts[i]);
    return chunks;
  }

  void expect(bool is_met, const char* fault) {
    if (!is_met) faults.insert(fault);
  }

  void copy_blocks() {
    for (const BlockCopy& copy : scheduler.take_copies()) {
      const auto block = [&](BlockId id) {
        return &tokens_[copy.group].at(product(id, kBlockSize));
      };
      std::copy_n(block(copy.from), kBlockSize, block(copy.to));
      ++num_copies;
    }
  }

  // Returns the number of tokens that the step generated for the sequence.
  int verify(Sequence& sequence) {
    if (sequence.num_draft_tokens == 0) return 1;
    expect(sequence.num_tokens() < sequence.max_length, "drafts past the end");
    const int begin = sequence.num_settled_tokens();
    int end = begin;
    while (end < sequence.num_tokens() && sequence.tokens[end] == token_at(end)) ++end;
    num_accepted += end - begin;
    num_rejected += sequence.num_tokens() - end;
    scheduler.settle(sequence, end - begin);
    return end - begin + 1;
  }

  void add_token(Sequence& sequence) {
    sequence.tokens.push_back(token_at(sequence.num_tokens()));
    if (sequence.num_tokens() < sequence.max_length) return;
    finished.push_back(scheduler.remove(sequence.id)->id);
  }

  void check_limits(const std::vector<Chunk>& chunks) {
    expect(scheduler.num_running() <= limits_.max_num_seqs, "too many sequences");
    int budget = limits_.max_num_batched_tokens;
    for (const Chunk& chunk : chunks) {
      bool is_one_image = false;
      for (const PlacedImage& image : chunk.sequence->images.placed) {
        if (chunk.end <= image.begin() || chunk.begin >= image.end()) continue;
        expect(image.features != nullptr, "no features");
        expect(chunk.end >= image.end(), "ends in an image");
        is_one_image |= chunk.begin >= image.begin() && chunk.end == image.end();
      }
      expect(chunk.end - chunk.begin <= budget || (is_one_image && budget > 0), "too many tokens");
      budget -= chunk.end - chunk.begin;
    }
  }

  void run_attention(const std::vector<Chunk>& chunks) {
    for (std::size_t group = 0; group < tokens_.size(); ++group) {
      for (const bool is_writing : {true, false}) {
        for (const Chunk& chunk : chunks) {
          const auto prefixes = prefixes_of(*chunk.sequence);
          const int first =
              is_writing ? chunk.begin
                         : limits_.cache.groups[group].attention_window.first_visible(chunk.begin);
          for (int index = first; index < chunk.end; ++index) {
            const BlockId block = chunk.sequence->cache.tables[group].ids.at(index / kBlockSize);
            std::uint64_t& place = tokens_[group].at(block * kBlockSize + index % kBlockSize);
            if (is_writing) place = prefixes[index + 1];
            expect(place == prefixes[index + 1], "wrong keys");
          }
        }
      }
    }
  }

  void run_recurrence(const std::vector<Chunk>& chunks) {
    std::map<BlockId, std::uint64_t> written;
    std::set<BlockId> read_only;
    for (const Chunk& chunk : chunks) {
      expect(chunk.state.has_value() == !states_.empty(), "no state");
      if (!chunk.state) continue;
      const StateSpan& span = *chunk.state;
      const auto prefixes = prefixes_of(*chunk.sequence);
      expect((span.from ? states_.at(*span.from) : 1) == prefixes[chunk.begin], "wrong state");
      if (span.from && span.from != span.to) read_only.insert(*span.from);
      std::vector<StateSpan::Snapshot> writes = span.snapshots;
      writes.push_back({span.num_tokens, span.to});
      for (const auto& write : writes) {
        expect(written.emplace(write.slot, prefixes[chunk.begin + write.num_tokens]).second,
               "slot written twice");
      }
    }
    for (const auto& [slot, prefix] : written) {
      expect(!read_only.contains(slot), "slot read and written");
      states_.at(slot) = prefix;
    }
  }

  SchedulerLimits limits_;
  std::optional<LookupDrafter> drafter_;
  RequestId last_id_ = 0;
  RequestId submission_id_ = 0;
  std::vector<std::vector<std::uint64_t>> tokens_;  // for each group
  std::vector<std::uint64_t> states_ = std::vector<std::uint64_t>(limits_.cache.num_slots);
};

TEST(Scheduler, ALongPromptIsChunkedAndDoesNotHoldUpDecoding) {
  Driver driver({full(100), 8, 20});
  driver.add(count_up(5), 10);
  driver.add(count_up(40, 1000), 10);
  EXPECT_THAT(driver.step(), ElementsAre(Span{1, 0, 5}, Span{2, 0, 15}));
  EXPECT_THAT(driver.step(), ElementsAre(Span{1, 5, 6}, Span{2, 15, 34}));
  EXPECT_THAT(driver.step(), ElementsAre(Span{1, 6, 7}, Span{2, 34, 40}));
  EXPECT_THAT(driver.step(), ElementsAre(Span{1, 7, 8}, Span{2, 40, 41}));
}

TEST(Scheduler, LongPromptsLeaveRoomForAShortOneAndStillShareTheirPrefix) {
  Driver driver({full(100), 8, 32});
  driver.add(count_up(200), 1);
  driver.add(count_up(200), 1);
  driver.add(count_up(20, 1000), 2);
  EXPECT_THAT(driver.step(), ElementsAre(Span{1, 0, 16}, Span{3, 0, 16}));
  EXPECT_THAT(driver.step(), ElementsAre(Span{1, 16, 44}, Span{3, 16, 20}));
  EXPECT_THAT(driver.step(), ElementsAre(Span{1, 44, 75}, Span{3, 20, 21}));
  EXPECT_THAT(driver.step(), ElementsAre(Span{1, 75, 107}));
  driver.run();
  EXPECT_LE(driver.num_computed, 200 + kBlockSize + 21);
  EXPECT_THAT(driver.faults, IsEmpty());
}

TEST(Scheduler, TheShortestPromptIsServedFirstFromWhatALongOneLeaves) {
  Driver driver({full(100), 8, 32});
  for (const int length : {800, 100, 100, 5}) driver.add(count_up(length, 1000 * length), 1);
  EXPECT_THAT(driver.step(), ElementsAre(Span{1, 0, 16}, Span{2, 0, 11}, Span{4, 0, 5}));
}

TEST(Scheduler, TheManyChoicesOfOneRequestDoNotUseUpWhatALongPromptLeaves) {
  Driver driver({full(100), 32, 32});
  driver.add(count_up(800), 1);
  for (int i = 0; i < 20; ++i) {
    driver.continues_submission = i > 0;
    driver.add({1000}, 10);
  }
  driver.continues_submission = false;
  driver.add(count_up(5, 2000), 1);
  EXPECT_THAT(driver.step(), Contains(Span{22, 0, 5}));
}

TEST(Scheduler, PromptsThatEachFitAStepLeaveRoomForAShortOne) {
  Driver driver({full(100), 8, 32});
  for (const int first : {1000, 2000, 3000}) driver.add(count_up(20, first), 1);
  driver.add(count_up(5), 1);
  EXPECT_THAT(driver.step(), ElementsAre(Span{1, 0, 20}, Span{2, 0, 7}, Span{4, 0, 5}));
}

TEST(Scheduler, ALargeSubmissionFillsTheEngineAndYieldsToALaterRequest) {
  const SchedulerLimits few_places{full(100), 8, 64};
  const SchedulerLimits few_blocks{full(24), 16, 256};
  for (const SchedulerLimits& limits : {few_places, few_blocks}) {
    Driver driver(limits);
    driver.continues_submission = true;
    for (int i = 0; i < 50; ++i) driver.add(count_up(17, 1000 * i), 14);
    for (int i = 0; i < 4; ++i) driver.step();
    EXPECT_EQ(driver.scheduler.num_running(), 8);

    driver.continues_submission = false;
    driver.add(count_up(5, 99000), 1);
    EXPECT_THAT(driver.step(), Contains(Span{51, 0, 5}));
    driver.run();
    EXPECT_EQ(driver.scheduler.num_preemptions(), 1);
    EXPECT_THAT(driver.faults, IsEmpty());
  }
}

TEST(Scheduler, ALargeSubmissionEndsAmongEndlessOtherRequests) {
  Driver driver({full(100), 4, 64});
  driver.continues_submission = true;
  for (int i = 0; i < 10; ++i) driver.add({i}, 1);
  driver.continues_submission = false;
  // Each of the ten waits once for the 16 before it, of which a step serves four.
  for (int step = 0; step < 10 * 4; ++step) {
    while (driver.scheduler.num_waiting() < 16) driver.add({99}, 1);
    driver.step();
  }
  EXPECT_THAT(driver.scheduler.ids(), ::testing::Each(::testing::Gt(10U)));
}

TEST(Scheduler, AThresholdLimitsEachPromptsPartOfAStep) {
  Driver driver({.cache = full(100),
                 .max_num_seqs = 8,
                 .max_num_batched_tokens = 32,
                 .max_chunk_tokens = 20});
  for (const int first : {0, 1000}) driver.add(count_up(30, first), 1);
  EXPECT_THAT(driver.step(), ElementsAre(Span{1, 0, 20}, Span{2, 0, 12}));
}

TEST(Scheduler, RequestsThatArriveTogetherComputeTheirPrefixOnce) {
  Driver driver({full(100), 8, 512});
  for (const int length : {40, 50, 32}) driver.add(count_up(length), 1);
  // The last token is always computed, since its logits are needed.
  EXPECT_THAT(driver.step(), ElementsAre(Span{1, 0, 40}, Span{2, 32, 50}, Span{3, 16, 32}));
  EXPECT_THAT(driver.faults, IsEmpty());
}

TEST(Scheduler, APrefixThatEndsInsideABlockIsCopiedOnceItIsComputed) {
  Driver driver({full(100), 8, 80});
  for (int i = 1; i <= 3; ++i) driver.add(count_up(20, 1000 * i, count_up(40)), 1);
  EXPECT_THAT(driver.step(), ElementsAre(Span{1, 0, 60}, Span{2, 32, 52}));
  EXPECT_THAT(driver.step(), ElementsAre(Span{2, 52, 60}, Span{3, 40, 60}));
  EXPECT_THAT(driver.faults, IsEmpty());
}

TEST(Scheduler, DraftsShrinkWithTheLoadAndStopWhereTheyAreWrong) {
  const auto run = [](int num_sequences, const std::function<TokenId(int)>& token_at) {
    Driver driver({full(2000), 64, 256}, LookupSettings{5, 2, 4});
    driver.token_at = token_at;
    for (int i = 0; i < num_sequences; ++i) driver.add({i}, 200);
    driver.run();
    EXPECT_THAT(driver.faults, IsEmpty());
    return std::pair(driver.num_accepted / num_sequences, driver.num_rejected / num_sequences);
  };
  const auto [num_right, num_wrong] = run(1, [](int index) { return index % 10; });
  EXPECT_GT(num_right, 150);
  EXPECT_EQ(num_wrong, 0);
  // Each bigram occurred before with a different next token, so prompt lookup drafts
  // wrongly.
  const auto misleading = [](int index) { return index % 3 == 2 ? index : index % 3; };
  EXPECT_LT(run(1, misleading).second, 15);
  EXPECT_EQ(run(64, misleading).second, 0);
}

TEST(Scheduler, TheCacheGivesUpTheEndOfTheOldestPrefixFirst) {
  Driver driver({full(7), 8, 512});
  driver.serve(count_up(49));
  driver.serve(count_up(49, 1000));
  driver.serve(count_up(17, 2000));
  EXPECT_EQ(driver.serve(count_up(49)), 32);
}

TEST(Scheduler, PreemptionFallsOnTheYoungestAndRecomputesLittle) {
  Driver driver({full(12), 8, 64, {}, false});
  for (int i = 0; i < 6; ++i) driver.add(count_up(10, i * 1000), 150);
  driver.run();
  EXPECT_THAT(driver.finished, ElementsAre(1, 2, 3, 4, 5, 6));
  EXPECT_GT(driver.scheduler.num_preemptions(), 5);
  EXPECT_LT(driver.num_computed, 2 * 6 * 160);
  EXPECT_THAT(driver.faults, IsEmpty());
}

TEST(Scheduler, ALowerPriorityGoesFirstAndIsPreemptedLast) {
  Driver driver({full(12), 8, 20});
  driver.add(count_up(40), 100, 5);
  EXPECT_THAT(driver.step(), ElementsAre(Span{1, 0, 20}));
  driver.add(count_up(4, 1000), 140, 5);
  driver.add(count_up(15, 2000), 140, -1);
  EXPECT_THAT(driver.step(), ElementsAre(Span{3, 0, 15}, Span{1, 20, 23}, Span{2, 0, 2}));
  driver.run();
  EXPECT_THAT(driver.finished, ElementsAre(3, 1, 2));
  EXPECT_GT(driver.scheduler.num_preemptions(), 0);
}

TEST(Scheduler, ASequenceThatWaitsForItsMaskIsPassedOver) {
  Driver driver({full(100), 8, 20});
  driver.add(count_up(5), 10).is_constrained = true;
  EXPECT_THAT(driver.step(), ElementsAre(Span{1, 0, 5}));
  EXPECT_THAT(driver.step(), IsEmpty());
  driver.add(count_up(3), 10);
  EXPECT_THAT(driver.step(), ElementsAre(Span{2, 0, 3}));
  driver.supply();
  EXPECT_THAT(driver.step(), ElementsAre(Span{1, 5, 6}, Span{2, 3, 4}));
}

TEST(Scheduler, AnImageIsComputedWholeAndOnceForRequestsThatShareIt) {
  Driver driver({full(100), 8, 20});
  for (int i = 0; i < 2; ++i) Driver::add_whole_image(driver.add(count_up(50), 1), {3, 43}, 1);
  EXPECT_THAT(driver.step(), ElementsAre(Span{1, 0, 3}, Span{2, 0, 3}));
  EXPECT_THAT(driver.step(), IsEmpty());
  driver.supply();
  EXPECT_THAT(driver.step(), ElementsAre(Span{1, 3, 43}));
  EXPECT_THAT(driver.step(), ElementsAre(Span{1, 43, 50}, Span{2, 48, 50}));
  EXPECT_THAT(driver.faults, IsEmpty());
}

TEST(Scheduler, LayersOfShortReachServeAndResumeASequenceFarLongerThanTheirBlocks) {
  for (const AttentionWindow& attention_window :
       {AttentionWindow{.window = 40}, AttentionWindow{.chunk = 48}}) {
    Driver driver({{{{{}, 100}, {attention_window, 6}}, 0, 32}, 8, 32});
    EXPECT_EQ(driver.serve(count_up(1000)), 0);
    EXPECT_EQ(driver.serve(count_up(1100)), 992);
    EXPECT_EQ(driver.serve(count_up(500)), 0);
    EXPECT_THAT(driver.faults, IsEmpty());
  }
}

TEST(Scheduler, AnAcceptedDraftLeavesASnapshotAtItsLastBlock) {
  for (int length = 20; length < 26; ++length) {
    Driver driver({hybrid(12), 2, 64}, LookupSettings{5, 2, 4});
    driver.serve(count_up(length), 90 - length);
    std::vector<TokenId> turn = count_up(length);
    turn.resize(90, 7);
    EXPECT_EQ(driver.serve(turn), 80);
    EXPECT_GT(driver.num_accepted, 40);
    EXPECT_THAT(driver.faults, IsEmpty());
  }
}

TEST(Scheduler, ASecondTurnResumesFromTheEndOfTheFirstOrOfItsPrompt) {
  Driver driver({hybrid(8), 2, 64});
  driver.serve(count_up(98), 60);
  std::vector<TokenId> turn = count_up(98);
  turn.resize(158, 7);
  EXPECT_EQ(driver.serve(count_up(9, 1000, turn)), 144);
  EXPECT_EQ(driver.serve(count_up(9, 1000, count_up(98))), 96);
  EXPECT_EQ(driver.serve(count_up(9, 1000, count_up(95))), 80);
  EXPECT_THAT(driver.faults, IsEmpty());
}

TEST(Scheduler, RequestsThatShareASystemPromptComeToShareASnapshot) {
  Driver driver({hybrid(16), 8, 512});
  for (int i = 1; i <= 4; ++i) driver.add(count_up(50, 1000 * i, count_up(70)), 1);
  EXPECT_THAT(driver.step(), ElementsAre(Span{1, 0, 120}, Span{2, 0, 120}));
  EXPECT_THAT(driver.step(), ElementsAre(Span{3, 64, 120}, Span{4, 64, 120}));
  EXPECT_THAT(driver.faults, IsEmpty());
}

// Random limits, with a cache barely larger than one sequence of 128 tokens needs.
SchedulerLimits any_limits() {
  SchedulerLimits limits{{}, *between(1, 6), *between(1, 70), {}, *between(0, 3) > 0};
  CacheSize& cache = limits.cache;
  cache.max_chunk_tokens = std::max(limits.max_num_batched_tokens, kLongestImage);
  for (const AttentionWindow& attention_window :
       {AttentionWindow{}, AttentionWindow{.window = *between(1, 40)},
        AttentionWindow{.chunk = *between(1, 40)}}) {
    if (*between(0, 2) == 0) continue;
    cache.groups.push_back(
        {attention_window,
         max_held_blocks(attention_window, 128, cache.max_chunk_tokens) + *between(0, 6)});
  }
  if (cache.groups.empty() || *between(0, 1) == 0) cache.num_slots = *between(2, 8);
  return limits;
}

void add_any_request(Driver& driver) {
  auto prompt = count_up(*between(1, 30), 1000 * *between(0, 2), count_up(*between(0, 60)));
  if (*between(0, 1) == 0) {
    // A prompt that repeats an earlier output, or a rejected draft of that output.
    prompt = count_up(*between(1, 2));
    for (int count = *between(0, 60); count > 0; --count) {
      prompt.push_back(driver.token_at(static_cast<int>(prompt.size())));
    }
    prompt.resize(prompt.size() + *between(0, 20), 7);
  }
  driver.continues_submission = *between(0, 1) == 0;
  Sequence& sequence = driver.add(prompt, *between(1, 38), *between(0, 2));
  sequence.is_constrained = *between(0, 3) == 0;
  const TokenRange run = *between(0, 1) == 0 ? TokenRange{0, 20} : TokenRange{9, 9 + kLongestImage};
  if (run.end <= sequence.num_tokens() && *between(0, 1) == 0) {
    Driver::add_whole_image(sequence, run, *between(0, 1));
  }
}

TEST(Scheduler, AnyTrafficEndsWithEveryRequestServedAndEverythingBack) {
  std::uint64_t num_preemptions = 0;
  std::array<int, 3> counts{};
  check_property(200, [&] {
    std::optional<LookupSettings> lookup;
    if (*between(0, 1) == 0) lookup = {*between(1, 20), *between(1, 2), *between(2, 4)};
    Driver driver(any_limits(), lookup);
    driver.token_at = [](int index) { return index % 13 == 0 ? index : 7; };
    std::size_t num_open = 0;
    for (int event = *between(1, 60); event > 0; --event) {
      const int kind = *between(0, 39);
      if (kind < 10) {
        add_any_request(driver);
        ++num_open;
      }
      if (kind >= 10 && kind < 13 && driver.scheduler.remove(*between(1, 10))) --num_open;
      if (kind == 13) driver.scheduler.reset_prefix_cache();
      if (kind == 14) num_open -= driver.fail_step();
      if (kind >= 15 && kind < 22) driver.supply();
      if (kind >= 22) driver.step();
    }
    driver.run();
    RC_ASSERT(driver.faults == std::set<std::string>());
    RC_ASSERT(driver.finished.size() == num_open);
    num_preemptions += driver.scheduler.num_preemptions();
    counts = {counts[0] + driver.num_accepted, counts[1] + driver.num_rejected,
              counts[2] + driver.num_copies};
  });
  EXPECT_THAT(counts, ::testing::Each(::testing::Gt(20))) << "too few drafts or copies";
  EXPECT_GT(num_preemptions, 50) << "the cases no longer reach preemption";
}

}  // namespace
}  // namespace graft::test
