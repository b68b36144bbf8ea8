#pragma once

#include <functional>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "cache/cache_manager.h"
#include "engine/speculation/draft_sampler.h"
#include "engine/speculation/tap_store.h"
#include "models/drafts/draft_network.h"

namespace graft {

class DraftRunner;

// A sequence as a draft network follows it, in the rows that DraftNetwork describes.
class Track final : public DraftState {
 public:
  Track(DraftRunner& runner, const Sequence& sequence);
  ~Track() override;
  void release() override;

  [[nodiscard]] const Sequence& sequence() const { return sequence_; }

  bool is_dropped = false;   // it gets no more drafts
  std::vector<Guess> draft;  // the latest

 private:
  friend class DraftRunner;

  DraftRunner& runner_;
  const Sequence& sequence_;
  std::list<Track*>::iterator place_;  // in DraftRunner::tracks()
  CacheHold hold_;
  bool has_started_ = false;  // whether hold_ holds anything
  // Rows before this are in the cache. Until it has started, this is the latest prefix cache hit.
  int num_computed_ = 0;
  // Set until the rows after num_computed_ are settled: how many of them hold draft tokens.
  std::optional<int> num_draft_rows_;
  std::map<int, int> slots_;  // a head's row -> the TapStore slot with the target's state
};

struct DraftLimits {
  CacheSize cache;
  bool enable_prefix_caching = true;
  int max_pass_tokens = 0;  // at most cache.max_chunk_tokens
  int max_length = 0;       // of a sequence that gets drafts
  int num_tap_slots = 0;
  int tap_width = 0;
};

// Runs a draft network over a paged cache of its own, which has its own prefix cache. So the
// network may lag behind the target by any distance, and a sequence with no room here just gets no
// draft.
//
// Where the target's prefix cache saved it from computing a state that a head needs, the head reads
// zeros. That is usually the one row at the end of the hit, whose token differs between requests.
class DraftRunner {
 public:
  // Is given the tracks whose drafts could grow, and removes those that should not.
  using Prune = std::function<void(std::vector<Track*>& tracks)>;

  // The references must outlive the runner.
  DraftRunner(const DraftNetwork& network, const CachePlan& plan, Backend& backend,
              DraftSampler sampler, const DraftLimits& limits);

  [[nodiscard]] const DraftShape& shape() const { return network_.shape(); }
  [[nodiscard]] const DraftLimits& limits() const { return limits_; }
  [[nodiscard]] const std::list<Track*>& tracks() const { return tracks_; }  // oldest first

  // For a head: makes the step keep its states for each chunk's track, where that is not null.
  void tap(std::span<const Chunk> chunks, std::span<Track* const> tracks, Step& step);
  // Once a step's tokens are known: keeps what was computed of accepted draft tokens, and frees the
  // rest. The methods below need this first.
  void settle(Track& track);

  // How many rows are yet to be computed, besides the one that predicts the next token.
  [[nodiscard]] int num_behind(const Track& track) const;
  // Computes as many of those rows as fit one pass, and returns how many that was.
  int catch_up(std::span<Track* const> tracks);
  // Sets each track's `draft`, in one pass for each of up to `depth` tokens, and returns the number
  // of passes. A track gets no draft unless the first pass has room for all that it is behind.
  int draft(std::span<Track* const> tracks, int depth, const Prune& prune);
  // Waits until the passes have run.
  void wait();

  void reset_prefix_cache() { manager_.forget_all(); }
  // For a pass that could not be launched, and so has left published blocks unfilled.
  void start_over();
  void release_cache();
  void allocate_cache();

 private:
  friend class Track;

  struct Pass;
  struct Lane;

  [[nodiscard]] std::span<const TokenId> row_tokens(const Track& track) const;
  [[nodiscard]] int num_known_rows(const Track& track) const;
  void enter(Track& track);
  void release(Track& track);
  void release_slots(Track& track, int begin, int end);
  bool start(Track& track);
  std::optional<Lane> open_lane(Track& track, int depth, Pass& pass);
  void add_rows(Pass& pass, Track& track, int begin, std::span<const TokenId> tokens,
                const std::optional<StateSpan>& state) const;
  void take_taps(Pass& pass, Track& track, int begin, int end);
  Pass begin_pass();
  Tensor run_known_rows(const Pass& pass);
  std::vector<Track*> guess(std::span<Lane> lanes, Tensor state);

  const DraftNetwork& network_;
  Backend& backend_;
  DraftSampler sampler_;
  DraftLimits limits_;
  KvCache cache_;
  CacheManager manager_;
  std::optional<TapStore> taps_;  // for a head, while the cache is allocated
  std::list<Track*> tracks_;
};

}  // namespace graft
