#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <unordered_map>
#include <vector>

#include "backend/backend.h"
#include "cache/cache_manager.h"
#include "engine/scheduling/sequence.h"

namespace graft {

struct SchedulerLimits {
  CacheSize cache;
  int max_num_seqs = 0;
  int max_num_batched_tokens = 0;  // one whole image may go beyond it
  std::optional<int> max_loras;
  bool enable_prefix_caching = true;
  std::optional<LookupSettings> lookup;  // unset: no drafts
  int rows_per_weight_read = BackendTraits().rows_per_weight_read;
  int max_chunk_tokens = 0;  // of one sequence in a step; 0 for no limit
};

// Decides which tokens each step computes. It counts tokens and blocks and knows no model: a prompt
// and a newly sampled token alike are tokens not yet computed. Drafts get only the tokens and the
// blocks that are left over.
//
// Sequences rank by priority and then by arrival, and none starts before a waiting one of better
// rank. When blocks run out the last gives up its own and waits again, so the first always
// advances. One that has nothing to compute yet, for want of a mask or an image, is passed over.
//
// A submission has at most an eighth of max_num_seqs regular sequences. Its others are extra: they
// rank behind all regular ones of their priority, and give up their room to them. When a regular
// one ends, the first extra one becomes regular, as if it had just arrived.
//
// A prompt that would fill the rest of a step leaves up to half of that to much shorter ones behind
// it, the shortest first.
//
// A step may be scheduled while the one before is in flight. A sequence that is preempted then
// starts again only once its results have been collected.
class Scheduler {
 public:
  explicit Scheduler(const SchedulerLimits& limits)
      : limits_(limits), cache_(limits.cache, limits.enable_prefix_caching) {}

  void add(std::unique_ptr<Sequence> sequence);

  // The next step's work, which counts as computed from here on. It is empty only if every running
  // sequence was passed over.
  std::vector<Chunk> schedule();
  // What must be done to the cache first, even if there is no work.
  std::vector<BlockCopy> take_copies() { return cache_.take_copies(); }
  // Must follow the step for each sequence that got a draft, unless it is removed. Takes the draft
  // out of its tokens. The first `num_accepted` stay computed, for the caller to add again.
  void settle(Sequence& sequence, int num_accepted);
  // Must follow a step that was scheduled with tokens in slots, once those are known.
  void publish_known_tokens();
  // The sequences that the latest schedule() started from something in the cache.
  [[nodiscard]] const std::vector<RequestId>& latest_hits() const { return latest_hits_; }

  // Null if there is no sequence by that id. Removing one frees its blocks.
  [[nodiscard]] Sequence* find(RequestId id) const;
  std::unique_ptr<Sequence> remove(RequestId id);
  // Keeps what a sequence has computed from being reused.
  void distrust(const Sequence& sequence) { cache_.forget(sequence.cache); }
  // For a sequence whose result is not finite. Attention gives a later token's value the
  // weight 0, which does not cancel an infinity, so the fault may lie in a draft or in a copied
  // block. If it had either, it starts again with neither.
  bool retry_alone(Sequence& sequence);
  // Makes a sequence give up its draft and all that it has computed, and wait again.
  void restart(Sequence& sequence);
  void reset_prefix_cache() { cache_.forget_all(); }
  // For when a step has failed: no sequence goes on from anything that is in the cache.
  void start_over();

  [[nodiscard]] std::vector<RequestId> ids() const;
  [[nodiscard]] std::vector<Sequence*> running() const;
  [[nodiscard]] int num_running() const { return static_cast<int>(running_.size()); }
  [[nodiscard]] int num_waiting() const { return static_cast<int>(waiting_.size()); }
  [[nodiscard]] const CacheManager& cache() const { return cache_; }
  [[nodiscard]] std::uint64_t num_preemptions() const { return num_preemptions_; }

 private:
  // The part of a step that is kept for short sequences.
  struct Reserve {
    std::unordered_map<RequestId, int> shares;
    int num_tokens = 0;

    // Frees a sequence's share, and returns how many tokens are still kept for others.
    int release(const Sequence& sequence);
  };

  struct Submission {
    int num_regular = 0;
    std::set<RequestId> extras;
  };

  [[nodiscard]] Reserve reserve_behind(int place, int budget) const;
  void add_drafts(std::span<Chunk> chunks, int budget);
  bool admit_first(int place);
  std::optional<int> start(Sequence& sequence);
  [[nodiscard]] bool has_adapter_slot(const Sequence& sequence) const;
  bool can_skip_ahead(Sequence& sequence) const;
  bool grow(Sequence& sequence);
  void preempt_last();
  void send_back(int place);
  void promote(const Sequence& extra);
  std::deque<std::unique_ptr<Sequence>>& queue_of(const Sequence& sequence);

  SchedulerLimits limits_;
  CacheManager cache_;
  std::deque<std::unique_ptr<Sequence>> running_;  // both in order of rank
  std::deque<std::unique_ptr<Sequence>> waiting_;
  std::unordered_map<RequestId, Sequence*> by_id_;
  std::unordered_map<RequestId, Submission> submissions_;
  std::uint64_t next_turn_ = 0;
  std::vector<RequestId> latest_hits_;
  std::vector<RequestId> scheduled_from_slots_;  // in the latest step
  std::uint64_t num_preemptions_ = 0;
};

}  // namespace graft
