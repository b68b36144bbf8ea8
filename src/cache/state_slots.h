#pragma once

#include <optional>
#include <span>
#include <vector>

#include "cache/block_pool.h"

namespace graft {

// The state slots that one sequence holds. Positions are counted in blocks.
struct StateHold {
  BlockId own = 0;
  std::optional<BlockId> current;   // next token's state: a snapshot, `own`, or unset (zeros)
  std::vector<int> kept_snapshots;  // positions whose snapshots later ones do not replace
  std::optional<Digest> trailing;   // key of the latest snapshot, if the next one is to replace it
  std::optional<BlockId>
      pending_snapshot;           // a snapshot of this step whose last token is not known yet
  std::vector<BlockId> in_draft;  // the state before each token of a draft; `own` gets the last
};

// Allocates the states of recurrent layers: one slot for each running sequence, and the remaining
// slots for snapshots, each cached under the key of the block that it follows. A state is as large
// as thousands of tokens' keys and values, so a sequence saves a snapshot only
// - near the end of its prompt, for a repeat of the prompt or the next turn of a chat,
// - at the end of the prefix that attention layers had cached, for others that share that prefix,
// - and at its last full block, for a later prompt that extends its output.
class StateSlots {
 public:
  explicit StateSlots(int num_slots) : pool_(num_slots) {}

  // Releases the snapshots that the previous step read and wrote.
  void begin_step();

  // The counterparts of BlockGroup's methods of the same names. A step may not read a snapshot that
  // it also writes, so has_room() is false while the needed snapshot is being written.
  // `num_shared_blocks` is the length of the prefix that attention layers have cached.
  void rule_out(std::span<const Digest> keys, std::vector<bool>& can_resume) const;
  [[nodiscard]] bool has_room(std::span<const Digest> keys) const;
  StateHold resume(std::span<const Digest> keys, int num_shared_blocks, int num_tokens);
  void release(const StateHold& hold);

  // Returns the slots that this step reads and writes for tokens [begin, end). first_row is unset.
  StateSpan advance(StateHold& hold, std::span<const Digest> keys, int begin, int end);
  // For a span whose last token completes a block but is not known yet, so the block has no key.
  // add_pending_snapshot() saves the span's final state if a slot is available. publish_snapshot()
  // publishes that snapshot, and must be called before the next begin_step().
  void add_pending_snapshot(StateHold& hold, StateSpan& span);
  void publish_snapshot(StateHold& hold, const Digest& key);
  // A recurrent state cannot be rolled back, so add_draft() takes a slot for each of `count` draft
  // tokens; the slots must be available. settle() keeps the state after the accepted tokens,
  // [begin, end), and releases the other slots.
  void add_draft(StateHold& hold, int count, StateSpan& span);
  void settle(StateHold& hold, std::span<const Digest> keys, int begin, int end);

  BlockPool& pool() { return pool_; }
  [[nodiscard]] const BlockPool& pool() const { return pool_; }

 private:
  BlockPool pool_;
  // Held for the present step.
  std::vector<BlockId> being_read_;
  std::vector<BlockId> being_written_;
};

}  // namespace graft
