#pragma once

#include <optional>
#include <span>
#include <vector>

#include "cache/block_pool.h"

namespace graft {

// One sequence's part in the slots. Places are counted in blocks.
struct StateHold {
  BlockId own = 0;
  std::optional<BlockId> current;   // what the next token starts from: zeros, a snapshot, or `own`
  std::vector<int> kept_snapshots;  // where a snapshot is to stay
  std::optional<Digest> trailing;   // the key of a snapshot that the next one replaces
  std::optional<BlockId> unnamed;   // a snapshot of this step whose last token is not known yet
  std::vector<BlockId> in_draft;    // the state before each token of a draft; `own` gets the last
};

// The states of recurrent layers: a slot for each running sequence, and snapshots in the others,
// under the key of the block that they follow. A state is as large as thousands of tokens' keys and
// values, so a sequence saves one only
// - near the end of its prompt, for the same prompt or the next turn of a chat,
// - where it parted from the prefix that attention layers had cached, for others that share as
// much,
// - and at the last block that it has filled, for a prompt that extends its output.
class StateSlots {
 public:
  explicit StateSlots(int num_slots) : pool_(num_slots) {}

  // Lets go of the snapshots that the previous step read and wrote.
  void begin_step();

  // These work as BlockGroup's of the same names. A step may not read a snapshot that it writes, so
  // has_room() is false until the next one. `num_shared_blocks` is the length of the prefix that
  // attention layers have cached.
  void rule_out(std::span<const Digest> keys, std::vector<bool>& can_resume) const;
  [[nodiscard]] bool has_room(std::span<const Digest> keys) const;
  StateHold resume(std::span<const Digest> keys, int num_shared_blocks, int num_tokens);
  void release(const StateHold& hold);

  // What this step does with the slots to compute tokens [begin, end). Its first_row is not set.
  StateSpan advance(StateHold& hold, std::span<const Digest> keys, int begin, int end);
  // For a span that completes a block with a token that is not known yet. The first saves its last
  // state, if there is room. The second publishes that, and must come before the next begin_step().
  void add_unnamed_snapshot(StateHold& hold, StateSpan& span);
  void name_snapshot(StateHold& hold, const Digest& key);
  // A state cannot be cut back, so each of `count` guessed tokens takes a slot, which must be
  // available, until settle() keeps the state after those that were right: tokens [begin, end).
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
