#pragma once

#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "cache/block_copy.h"
#include "cache/block_group.h"
#include "cache/prefix_keys.h"
#include "cache/state_slots.h"

namespace graft {

// What one sequence has of the cache. release() gives back its tables and its state.
struct CacheHold {
  PrefixKeys keys;
  std::vector<BlockTable> tables;  // one for each group
  std::optional<StateHold> state;
  bool may_copy = true;
  bool has_met_other_tokens = false;  // than its own: in a draft, or in a block that it copied
};

// Deals out every kind of cache in terms of tokens, so that its caller need know none of them.
//
// Nothing is given back or published for tokens beyond those that the caller has settled on, so a
// draft that is rejected leaves no trace.
class CacheManager {
 public:
  CacheManager(const CacheSize& size, bool caches_prefixes);

  // Must precede the calls that make up a step, once the previous step has been queued.
  void begin_step();

  // How many of the first `most` tokens the cache could stand in for.
  int count_cached(CacheHold& hold, std::span<const TokenId> tokens, int most) const;
  // Takes those and returns their count, if there is room to grow() and `num_spare` blocks beyond.
  // It may take the first tokens of one more block, as a copy.
  std::optional<int> start(CacheHold& hold, std::span<const TokenId> tokens, int most,
                           int num_spare);
  // The copies that are owed. They must be made in order, before the step runs.
  std::vector<BlockCopy> take_copies() { return std::exchange(copies_, {}); }
  // Makes room for a chunk that starts at `num_computed`. False if there is too little.
  bool grow(CacheHold& hold, int num_computed, int num_tokens);
  // Counts tokens [begin, end) as computed by this step, and says what recurrent layers must do.
  // The last token may be a token_in_slot().
  std::optional<StateSpan> advance(CacheHold& hold, std::span<const TokenId> tokens, int begin,
                                   int end);
  // Once that token is known, and before the next begin_step(): publishes the block that it ends.
  void publish_last_block(CacheHold& hold, std::span<const TokenId> tokens);
  // Makes room for up to `count` guessed tokens after those, and extends `state` over them. Returns
  // for how many.
  int add_draft(CacheHold& hold, int begin, int end, int count, std::optional<StateSpan>& state);
  // After the step: `tokens` end with what was accepted of the draft that started at `begin`.
  void settle(CacheHold& hold, std::span<const TokenId> tokens, int begin);
  void release(CacheHold& hold);

  // Keep what one sequence, or every sequence, has computed from being found again.
  void forget(const CacheHold& hold);
  void forget_all();

  [[nodiscard]] int num_held_blocks() const;
  [[nodiscard]] int num_held_slots() const { return states_ ? states_->pool().num_held() : 0; }

 private:
  // The longest cached prefix, in blocks: for all layers, and for attention layers alone.
  struct Hit {
    int num_blocks = 0;
    int num_attention_blocks = 0;
  };

  Hit find(CacheHold& hold, std::span<const TokenId> tokens, int most) const;
  int open_block(CacheHold& hold, std::span<const TokenId> tokens, int block, int most);
  void publish(CacheHold& hold, std::span<const TokenId> tokens, int begin, int end);
  std::vector<BlockPool*> pools();

  bool caches_prefixes_;
  std::vector<BlockGroup> groups_;
  std::optional<StateSlots> states_;
  std::vector<BlockCopy> copies_;
};

}  // namespace graft
