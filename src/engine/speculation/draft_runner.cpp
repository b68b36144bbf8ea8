#include "engine/speculation/draft_runner.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "engine/speculation/drafter.h"

namespace graft {

struct DraftRunner::Pass {
  Step step;
  std::vector<int> slots;  // for a head's known rows

  void output_last_row() {
    step.output_indexes.push_back(step.rows.count() - 1);
    step.output_rows.append(1, nullptr);
  }
};

// A track while it is drafted for.
struct DraftRunner::Lane {
  Track* track = nullptr;
  int max_tokens = 0;
  // With recurrent layers, the slot for the state after each pass. CacheManager::settle() picks
  // one.
  std::vector<BlockId> states;
};

Track::Track(DraftRunner& runner, const Sequence& sequence) : runner_(runner), sequence_(sequence) {
  runner_.enter(*this);
}

Track::~Track() {
  runner_.release(*this);
  runner_.tracks_.erase(place_);
}

void Track::release() { runner_.release(*this); }

DraftRunner::DraftRunner(const DraftNetwork& network, const CachePlan& plan, Backend& backend,
                         DraftSampler sampler, const DraftLimits& limits)
    : network_(network),
      backend_(backend),
      sampler_(std::move(sampler)),
      limits_(limits),
      cache_(plan, backend, limits.cache),
      manager_(limits.cache, limits.enable_prefix_caching) {
  allocate_cache();
}

// The token of each row, as far as the host knows them.
std::span<const TokenId> DraftRunner::row_tokens(const Track& track) const {
  const Sequence& sequence = track.sequence_;
  const int num_known = sequence.num_settled_tokens() - (sequence.has_token_in_slot() ? 1 : 0);
  return std::span(sequence.tokens).first(num_known).subspan(shape().is_head() ? 1 : 0);
}

// A head's rows also need the target to have been there.
int DraftRunner::num_known_rows(const Track& track) const {
  const auto count = static_cast<int>(row_tokens(track).size());
  if (!shape().is_head()) return count;
  return std::min(count, track.slots_.empty() ? 0 : track.slots_.rbegin()->first + 1);
}

int DraftRunner::num_behind(const Track& track) const {
  return std::max(0, num_known_rows(track) - 1 - track.num_computed_);
}

void DraftRunner::enter(Track& track) {
  // The target's keys cover the salt, the adapter and the images. No row of a head has token 0.
  const PrefixKeys& keys = track.sequence_.cache.keys;
  track.hold_.keys = {keys.root.with_value(track.sequence_.tokens.front()), keys.marks};
  const auto tokens = row_tokens(track);
  if (!shape().is_head()) {
    track.num_computed_ =
        manager_.count_cached(track.hold_, tokens, static_cast<int>(tokens.size()) - 1);
  }
  track.place_ = tracks_.insert(tracks_.end(), &track);
}

void DraftRunner::release(Track& track) {
  manager_.release(track.hold_);
  release_slots(track, 0, std::numeric_limits<int>::max());
  track.has_started_ = false;
  track.num_computed_ = 0;
  track.num_draft_rows_.reset();
}

void DraftRunner::release_slots(Track& track, int begin, int end) {
  for (auto at = track.slots_.lower_bound(begin); at != track.slots_.end() && at->first < end;) {
    taps_->release(at->second);
    at = track.slots_.erase(at);
  }
}

void DraftRunner::tap(std::span<const Chunk> chunks, std::span<Track* const> tracks, Step& step) {
  const std::vector<int> slots = taps_->tap(step);
  if (slots.empty()) return;
  auto slot = slots.begin();
  for (std::size_t i = 0; i < chunks.size(); ++i) {
    for (int row = chunks[i].begin; row < chunks[i].end; ++row, ++slot) {
      const bool is_kept = tracks[i] != nullptr && tracks[i]->slots_.emplace(row, *slot).second;
      if (!is_kept) taps_->release(*slot);
    }
  }
}

void DraftRunner::settle(Track& track) {
  const std::optional<int> num_draft_rows = std::exchange(track.num_draft_rows_, std::nullopt);
  if (!num_draft_rows) return;
  const auto tokens = row_tokens(track);
  const int begin = track.num_computed_;
  if (shape().is_head()) {
    // The head computes even accepted rows again, from the target's states in place of its own.
    release_slots(track, static_cast<int>(tokens.size()), std::numeric_limits<int>::max());
    return;
  }
  // The last token is left to compute, for its logits.
  const int most = std::min(begin + *num_draft_rows, static_cast<int>(tokens.size()) - 1);
  int& end = track.num_computed_;
  while (end < most && tokens[end] == track.draft[end - begin].token) ++end;
  manager_.settle(track.hold_, tokens.first(end), begin);
}

// Starts a track on its cached prefix, unless it has started. False if there is no room.
bool DraftRunner::start(Track& track) {
  if (track.has_started_) return true;
  const std::optional<int> num_cached =
      manager_.start(track.hold_, row_tokens(track), num_known_rows(track) - 1, 0);
  if (!num_cached) return false;
  track.has_started_ = true;
  track.num_computed_ = *num_cached;
  release_slots(track, 0, *num_cached);
  return true;
}

DraftRunner::Pass DraftRunner::begin_pass() {
  return {{.rows = {&backend_}, .cache = &cache_, .output_rows = {&backend_}}};
}

void DraftRunner::add_rows(Pass& pass, Track& track, int begin, std::span<const TokenId> tokens,
                           const std::optional<StateSpan>& state) const {
  Step& step = pass.step;
  const int first_row = step.rows.count();
  const auto count = static_cast<int>(tokens.size());
  step.sequences.resize(track.hold_.tables.size());
  for (std::size_t group = 0; group < step.sequences.size(); ++group) {
    step.sequences[group].push_back({first_row, count, begin, track.hold_.tables[group].ids});
  }
  if (state) step.states.emplace_back(*state).first_row = first_row;
  step.rows.append(count, nullptr);
  for (int row = begin; row < begin + count; ++row) {
    // The target or its adapter may have more tokens than the network.
    const TokenId token = tokens[row - begin];
    step.tokens.push_back(token < shape().num_embeddings ? token : 0);
    step.positions.push_back(shape().has_grid_positions ? track.sequence_.images.position_of(row)
                                                        : Position{row, row, row});
  }
}

void DraftRunner::take_taps(Pass& pass, Track& track, int begin, int end) {
  if (!shape().is_head()) return;
  for (int row = begin; row < end; ++row) {
    const auto found = track.slots_.find(row);
    pass.slots.push_back(found == track.slots_.end() ? TapStore::kZeros : found->second);
  }
  release_slots(track, 0, end);
}

Tensor DraftRunner::run_known_rows(const Pass& pass) {
  cache_.copy_blocks(manager_.take_copies());
  if (pass.step.rows.count() == 0) return {};
  const Tensor state = taps_ ? network_.fuse(pass.step.rows, taps_->read(pass.slots)) : Tensor();
  return network_.forward(pass.step, state);
}

int DraftRunner::catch_up(std::span<Track* const> tracks) {
  const Arena::Scope pass_memory(backend_.arena());
  manager_.begin_step();
  Pass pass = begin_pass();
  for (Track* track : tracks) {
    const int room = limits_.max_pass_tokens - pass.step.rows.count();
    if (room == 0 || num_behind(*track) == 0) continue;
    const bool has_started = start(*track);
    const int begin = track->num_computed_;
    const int end = begin + std::min(room, num_behind(*track));
    if (!has_started || !manager_.grow(track->hold_, begin, end)) {
      release(*track);
      continue;
    }
    if (end == begin) continue;
    const auto tokens = row_tokens(*track);
    add_rows(pass, *track, begin, tokens.subspan(begin, end - begin),
             manager_.advance(track->hold_, tokens, begin, end));
    take_taps(pass, *track, begin, end);
    track->num_computed_ = end;
  }
  run_known_rows(pass);
  backend_.submit();
  return pass.step.rows.count();
}

// Adds a track's remaining rows to the first pass, and finds room for the later passes.
std::optional<DraftRunner::Lane> DraftRunner::open_lane(Track& track, int depth, Pass& pass) {
  const auto tokens = row_tokens(track);
  const auto end = static_cast<int>(tokens.size());
  if (num_known_rows(track) < end || !start(track)) return std::nullopt;
  const int begin = track.num_computed_;
  const int room = limits_.max_pass_tokens - pass.step.rows.count() - (end - begin);
  if (room < 0 || !manager_.grow(track.hold_, begin, end)) return std::nullopt;

  std::optional<StateSpan> state = manager_.advance(track.hold_, tokens, begin, end);
  std::optional<StateSpan> extended = state;
  const int max_length = std::min(track.sequence_.max_length - 1, limits_.max_length);
  // A draft's last token needs no row.
  const int num_wanted = std::min({depth - 1, max_length - track.sequence_.num_tokens() - 1, room});
  const int num_rows = manager_.add_draft(track.hold_, begin, end, num_wanted, extended);
  Lane lane{&track, num_rows + 1};
  if (state) {
    for (const auto& snapshot : std::span(extended->snapshots).last(num_rows)) {
      lane.states.push_back(snapshot.slot);
    }
    lane.states.push_back(state->to);
    state->to = lane.states.front();
  }
  add_rows(pass, track, begin, tokens.subspan(begin), state);
  take_taps(pass, track, begin, end);
  pass.output_last_row();
  track.num_computed_ = end;
  track.num_draft_rows_ = 0;
  return lane;
}

// Adds a token to each lane's draft, and returns the tracks that have room for another.
std::vector<Track*> DraftRunner::guess(std::span<Lane> lanes, Tensor state) {
  const Arena::Scope logits_memory(backend_.arena());
  Rows rows{&backend_};
  rows.append(state.rows, nullptr);
  std::vector<DraftSampler::Row> drafts;
  for (const Lane& lane : lanes) drafts.push_back({&lane.track->sequence_, lane.track->draft});
  const auto results = sampler_.sample(network_.logits(rows, state), drafts);

  std::vector<Track*> open;
  for (std::size_t i = 0; i < lanes.size(); ++i) {
    Track& track = *lanes[i].track;
    const auto& [guess, is_finite] = results[i];
    if (!is_finite) {
      manager_.forget(track.hold_);
      release(track);
      track.draft.clear();
      track.is_dropped = true;
    }
    if (!guess ||
        !can_follow(track.sequence_, static_cast<int>(track.draft.size()), guess->token)) {
      continue;
    }
    track.draft.push_back(*guess);
    if (std::ssize(track.draft) < lanes[i].max_tokens) open.push_back(&track);
  }
  return open;
}

int DraftRunner::draft(std::span<Track* const> tracks, int depth, const Prune& prune) {
  const Arena::Scope draft_memory(backend_.arena());
  manager_.begin_step();
  Pass first = begin_pass();
  std::vector<Lane> lanes;
  for (Track* track : tracks) {
    track->draft.clear();
    if (auto lane = open_lane(*track, depth, first)) lanes.push_back(std::move(*lane));
  }
  const Tensor states = run_known_rows(first);  // a row for each lane, which later passes reuse

  int num_passes = 0;
  while (!lanes.empty()) {
    ++num_passes;
    std::vector<Track*> open = guess(lanes, states.slice(0, static_cast<int>(lanes.size())));
    if (!open.empty()) prune(open);
    Pass pass = begin_pass();
    std::vector<Lane> kept;
    std::vector<int> kept_rows;
    for (int row = 0; row < std::ssize(lanes); ++row) {
      Lane& lane = lanes[row];
      Track& track = *lane.track;
      if (std::ranges::count(open, &track) == 0) continue;
      std::optional<StateSpan> state;
      if (!lane.states.empty())
        state = {0, 1, lane.states[num_passes - 1], lane.states[num_passes]};
      add_rows(pass, track, track.num_computed_ + num_passes - 1, {&track.draft.back().token, 1},
               state);
      pass.output_last_row();
      track.num_draft_rows_ = num_passes;
      kept.push_back(std::move(lane));
      kept_rows.push_back(row);
    }
    lanes = std::move(kept);
    if (lanes.empty()) break;
    const Arena::Scope pass_memory(backend_.arena());
    const Tensor state = pass.step.rows.allocate(states.cols);
    backend_.gather_rows(states, kept_rows, state);
    backend_.copy_columns(network_.forward(pass.step, state), 0, states.slice(0, state.rows));
  }
  return num_passes;
}

void DraftRunner::wait() {
  if (!backend_.traits().is_asynchronous) return;
  const Arena::Scope memory(backend_.arena());
  const Tensor marker = backend_.allocate(1, 1);
  backend_.write(std::vector{0.0F}, marker);
  backend_.read(marker);
}

void DraftRunner::start_over() {
  backend_.submit();
  for (Track* track : tracks_) release(*track);
  manager_.take_copies();
  manager_.forget_all();
}

void DraftRunner::release_cache() {
  start_over();
  taps_.reset();
  cache_.release();
}

void DraftRunner::allocate_cache() {
  cache_.allocate();
  if (shape().is_head() && !taps_) {
    taps_.emplace(backend_, shape().tap_depths, limits_.num_tap_slots, limits_.tap_width);
  }
}

}  // namespace graft
