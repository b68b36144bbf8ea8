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

// The cache resources that one sequence holds. CacheManager::release() frees `tables` and `state`.
struct CacheHold {
  PrefixKeys keys;
  std::vector<BlockTable> tables;  // one for each group
  std::optional<StateHold> state;
  bool may_copy = true;
  // Whether its blocks have held tokens that may not be its own: draft tokens, or the rest of a
  // block that was copied for a partial block match.
  bool may_hold_foreign_tokens = false;
};

// Manages KV blocks, recurrent state slots and prefix caching behind an interface that counts only
// tokens, so the scheduler need not know which kinds of cache a model has.
//
// Draft tokens cause no block to be released or published until settle() accepts them, so a
// rejected draft leaves no trace.
class CacheManager {
 public:
  CacheManager(const CacheSize& size, bool caches_prefixes);

  // Must precede the calls that make up a step, once the previous step has been queued.
  void begin_step();

  // The length in tokens of the longest cached prefix of whole blocks, up to `most`.
  int count_cached(CacheHold& hold, std::span<const TokenId> tokens, int most) const;
  // Starts a sequence on its cached prefix and returns the prefix's length, which may include a
  // partial block match. Returns nullopt unless there is room for grow() plus `num_spare` blocks.
  std::optional<int> start(CacheHold& hold, std::span<const TokenId> tokens, int most,
                           int num_spare);
  // The pending block copies for partial block matches. Make them in order, before the step runs.
  std::vector<BlockCopy> take_copies() { return std::exchange(copies_, {}); }
  // Allocates blocks for a chunk that starts at `num_computed`. False if too few are available.
  bool grow(CacheHold& hold, int num_computed, int num_tokens);
  // Counts tokens [begin, end) as computed by this step, and says what recurrent layers must do.
  // The last token may be a token_in_slot().
  std::optional<StateSpan> advance(CacheHold& hold, std::span<const TokenId> tokens, int begin,
                                   int end);
  // Publishes the block, if any, that a token_in_slot() given to advance() completes. Call it once
  // the token's id is known, and before the next begin_step().
  void publish_last_block(CacheHold& hold, std::span<const TokenId> tokens);
  // Allocates room for up to `count` draft tokens after the chunk [begin, end), and extends `state`
  // over them. Returns how many fit.
  int add_draft(CacheHold& hold, int begin, int end, int count, std::optional<StateSpan>& state);
  // Commits a draft after its step. tokens[begin:] are the accepted draft tokens.
  void settle(CacheHold& hold, std::span<const TokenId> tokens, int begin);
  void release(CacheHold& hold);

  // Remove one sequence's entries, or all entries, from the prefix cache.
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
  int match_partial_block(CacheHold& hold, std::span<const TokenId> tokens, int block, int most);
  void publish(CacheHold& hold, std::span<const TokenId> tokens, int begin, int end);
  std::vector<BlockPool*> pools();

  bool caches_prefixes_;
  std::vector<BlockGroup> groups_;
  std::optional<StateSlots> states_;
  std::vector<BlockCopy> copies_;
};

}  // namespace graft
