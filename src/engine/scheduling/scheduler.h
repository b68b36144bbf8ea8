#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <unordered_map>
#include <vector>

#include "cache/cache_manager.h"
#include "engine/scheduling/sequence.h"

namespace graft {

struct SchedulerLimits {
  CacheSize cache;
  int max_num_seqs = 0;
  int max_num_batched_tokens = 0;  // an image that cannot be split may exceed it
  std::optional<int> max_loras;
  bool enable_prefix_caching = true;
  int max_chunk_tokens = 0;  // of one sequence in a step; 0 for no limit
};

// Decides which tokens each step computes. It counts tokens and blocks and knows no model: a prompt
// and a newly sampled token alike are tokens not yet computed. Drafts get only the tokens and the
// blocks that are left over.
//
// Queue order is by priority and then by arrival, and no sequence is admitted ahead of an earlier
// one that waits. When blocks run out, the last running sequence is preempted, so the first always
// advances. A sequence that is waiting for a token mask or image features is skipped.
//
// So that one submission (one submit() call) cannot starve others, at most max(1, max_num_seqs / 8)
// of its sequences are "regular" and the rest are "extra". Extra sequences queue behind all regular
// ones of their priority, and are preempted to admit them. When a regular sequence ends, its
// submission's first extra one becomes regular, as if it had just arrived.
//
// A prefill that would use the rest of a step's token budget leaves up to half of that rest to
// later sequences with at most a quarter as many tokens to compute, shortest first.
//
// A step may be scheduled while the previous one is in flight. A sequence that is preempted
// meanwhile is readmitted only after its results have been collected.
class Scheduler {
 public:
  explicit Scheduler(const SchedulerLimits& limits)
      : limits_(limits), cache_(limits.cache, limits.enable_prefix_caching) {}

  void add(std::unique_ptr<Sequence> sequence);

  // Returns the next step's chunks, whose tokens count as computed from now on. The result is empty
  // only if every running sequence was skipped.
  std::vector<Chunk> schedule();
  // How many more tokens the step of these chunks may compute.
  [[nodiscard]] int spare_tokens(std::span<const Chunk> chunks) const;
  // Extends a sequence's last chunk, and its tokens, by as much of `draft` as the cache has room
  // for.
  void add_draft(Chunk& chunk, std::span<const TokenId> draft);
  // The block copies to make before the step runs, even if schedule() returned no chunks.
  std::vector<BlockCopy> take_copies() { return cache_.take_copies(); }
  // Call after the step for each sequence that got a draft and has not been removed. Removes the
  // draft from its tokens. The first `num_accepted` draft tokens stay computed, and the caller must
  // append them again.
  void settle(Sequence& sequence, int num_accepted);
  // Call after scheduling a step with token_in_slot() placeholders, once their ids are known.
  // Publishes the blocks that those tokens complete.
  void publish_known_tokens();
  // The sequences that the latest schedule() admitted with a prefix cache hit.
  [[nodiscard]] const std::vector<RequestId>& latest_hits() const { return latest_hits_; }

  // Null if there is no sequence by that id. Removing one frees its blocks.
  [[nodiscard]] Sequence* find(RequestId id) const;
  std::unique_ptr<Sequence> remove(RequestId id);
  // Keeps what a sequence has computed from being reused.
  void invalidate_cached(const Sequence& sequence) { cache_.forget(sequence.cache); }
  // For a sequence whose logits are not finite. Attention masks later tokens with weight 0, and 0 *
  // inf is NaN, so the cause may be a draft token or the unmatched rest of a copied block. If the
  // sequence had either, restarts it with both features off and returns true.
  bool retry_alone(Sequence& sequence);
  // Discards a sequence's draft and computed tokens, and moves it to the waiting queue.
  void restart(Sequence& sequence);
  void reset_prefix_cache() { cache_.forget_all(); }
  // For when the cache's contents are lost: preempts every running sequence and clears the prefix
  // cache.
  void start_over();

  [[nodiscard]] std::vector<RequestId> ids() const;
  [[nodiscard]] std::vector<Sequence*> running() const;
  [[nodiscard]] int num_running() const { return static_cast<int>(running_.size()); }
  [[nodiscard]] int num_waiting() const { return static_cast<int>(waiting_.size()); }
  [[nodiscard]] const CacheManager& cache() const { return cache_; }
  [[nodiscard]] std::uint64_t num_preemptions() const { return num_preemptions_; }

 private:
  // The part of a step's token budget that is reserved for short sequences.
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
  bool admit_first(int place);
  std::optional<int> start(Sequence& sequence);
  [[nodiscard]] bool has_adapter_slot(const Sequence& sequence) const;
  bool can_skip_ahead(Sequence& sequence) const;
  bool grow(Sequence& sequence);
  void preempt_last();
  void requeue(int place);
  void promote(const Sequence& extra);
  std::deque<std::unique_ptr<Sequence>>& queue_of(const Sequence& sequence);

  SchedulerLimits limits_;
  CacheManager cache_;
  std::deque<std::unique_ptr<Sequence>> running_;  // both in queue order
  std::deque<std::unique_ptr<Sequence>> waiting_;
  std::unordered_map<RequestId, Sequence*> by_id_;
  std::unordered_map<RequestId, Submission> submissions_;
  std::uint64_t next_turn_ = 0;
  std::vector<RequestId> latest_hits_;
  std::vector<RequestId> scheduled_from_slots_;  // in the latest step
  std::uint64_t num_preemptions_ = 0;
};

}  // namespace graft
