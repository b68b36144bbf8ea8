#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "cache/block_pool.h"
#include "engine/sequence.h"

namespace graft {

struct SchedulerLimits {
  int num_blocks = 0;  // enough for any one sequence
  int max_num_seqs = 0;
  int max_num_batched_tokens = 0;
  std::optional<int> max_loras;
  bool enable_prefix_caching = true;
};

// Decides which tokens each step computes. It counts tokens and blocks and knows no model: a prompt
// and a newly sampled token alike are tokens not yet computed.
//
// Sequences start in order of arrival, and none overtakes a waiting one. When blocks run out the
// youngest gives up its own and waits again, so the oldest always advances.
class Scheduler {
 public:
  explicit Scheduler(const SchedulerLimits& limits) : limits_(limits), pool_(limits.num_blocks) {}

  void add(std::unique_ptr<Sequence> sequence) { waiting_.push_back(std::move(sequence)); }

  // The next step's work, which counts as computed from here on. It is empty only if no sequence is
  // left. A sequence whose chunk reaches its end must get a token, or be removed, before the next.
  std::vector<Chunk> schedule();

  // Takes a sequence out and frees its blocks. Null if there is none by that id.
  std::unique_ptr<Sequence> remove(RequestId id);
  // Keeps what a sequence has computed from being reused.
  void distrust(const Sequence& sequence);
  void reset_prefix_cache() { pool_.unpublish_all(); }

  [[nodiscard]] std::vector<RequestId> ids() const;
  [[nodiscard]] int num_running() const { return static_cast<int>(running_.size()); }
  [[nodiscard]] int num_waiting() const { return static_cast<int>(waiting_.size()); }
  [[nodiscard]] int num_used_blocks() const { return pool_.num_held(); }
  [[nodiscard]] std::uint64_t num_preemptions() const { return num_preemptions_; }

 private:
  bool grow(Sequence& sequence);
  bool admit_next();
  [[nodiscard]] bool has_adapter_slot(const Sequence& sequence) const;
  std::vector<BlockId> find_cached_prefix(Sequence& sequence) const;
  Chunk take_chunk(Sequence& sequence, int token_budget);
  void release_blocks(Sequence& sequence);

  SchedulerLimits limits_;
  BlockPool pool_;
  std::deque<std::unique_ptr<Sequence>> running_;  // oldest first, and all older than any waiting
  std::deque<std::unique_ptr<Sequence>> waiting_;
  std::uint64_t num_preemptions_ = 0;
};

}  // namespace graft
