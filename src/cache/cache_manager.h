#pragma once

#include <optional>
#include <span>
#include <vector>

#include "cache/block_group.h"
#include "cache/prefix_keys.h"
#include "cache/state_slots.h"

namespace graft {

// What one sequence has of the cache. Only its keys outlast release().
struct CacheHold {
  PrefixKeys keys;
  std::vector<BlockTable> tables;  // one for each group
  std::optional<StateHold> state;
};

// Deals out every kind of cache in terms of tokens, so that its caller need know none of them.
//
// Nothing is given back or published for tokens beyond those that the caller has settled on, so a
// draft that is rejected leaves no trace.
class CacheManager {
 public:
  CacheManager(const CacheSize& size, bool caches_prefixes);

  // Must precede the calls that make up a step, once the previous step has run.
  void begin_step();

  // How many of the first `most` tokens the cache could stand in for.
  int count_cached(CacheHold& hold, std::span<const TokenId> tokens, int most) const;
  // Takes those and returns their count, if there is room to grow() and `num_spare` blocks beyond.
  std::optional<int> start(CacheHold& hold, std::span<const TokenId> tokens, int most,
                           int num_spare);
  // Makes room for a chunk that starts at `num_computed`. False if there is too little.
  bool grow(CacheHold& hold, int num_computed, int num_tokens);
  // Counts tokens [begin, end) as computed by this step, and says what recurrent layers must do.
  std::optional<StateSpan> advance(CacheHold& hold, std::span<const TokenId> tokens, int begin,
                                   int end);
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
  void publish(CacheHold& hold, std::span<const TokenId> tokens, int begin, int end);
  std::vector<BlockPool*> pools();

  bool caches_prefixes_;
  std::vector<BlockGroup> groups_;
  std::optional<StateSlots> states_;
};

}  // namespace graft
