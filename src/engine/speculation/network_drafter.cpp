#include "engine/speculation/network_drafter.h"

#include <algorithm>
#include <new>
#include <numeric>
#include <utility>

#include "backend/sampling.h"
#include "engine/runner.h"

namespace graft {
namespace {

// An answer is expected to go on for as long as it has lasted, and for at least this many tokens.
constexpr int kUsualAnswerTokens = 128;

DraftPolicy::Kind kind_of(const Sequence& sequence) {
  const Digest weights = sequence.adapter ? sequence.adapter->digest() : Digest();
  return weights.low ^ (is_greedy(*sequence.params) ? 1 : 0);
}

int expect_tokens_left(const Sequence& sequence) {
  return std::min(sequence.max_length - sequence.num_tokens(),
                  std::max(kUsualAnswerTokens, static_cast<int>(sequence.output().size())));
}

}  // namespace

// The sequence's track, or null if it can get no more drafts.
Track* NetworkDrafter::follow(Sequence& sequence) {
  if (!sequence.takes_drafts || sequence.is_constrained || sequence.pooling) return nullptr;
  // The first token is never drafted for, and the last is never drafted.
  const int length = std::max(sequence.num_settled_tokens(), sequence.num_prompt_tokens + 1);
  const int max_length = std::min(sequence.max_length - 1, runner_->limits().max_length);
  if (length >= max_length) return nullptr;
  if (!sequence.draft_state) {
    auto track = std::make_unique<Track>(*runner_, sequence);
    track->is_dropped = runner_->shape().is_head() && policy_ && !policy_->is_solvent();
    sequence.draft_state = std::move(track);
  }
  auto& track = static_cast<Track&>(*sequence.draft_state);
  return track.is_dropped ? nullptr : &track;
}

// One step leaves a track behind by at most its draft, which the next draft's first pass computes.
bool NetworkDrafter::is_behind(const Track& track) const {
  return runner_->num_behind(track) > max_draft_tokens() + 1;
}

Drafts NetworkDrafter::propose(std::span<const Chunk> chunks, int budget) {
  for (Track* track : runner_->tracks()) runner_->settle(*track);
  std::vector<std::size_t> indexes;  // of the chunks that could take a draft
  std::vector<Track*> tracks;
  for (std::size_t i = 0; i < chunks.size(); ++i) {
    if (std::ssize(tracks) == std::min(budget, kLogitRows)) break;
    Track* track = can_take_draft(chunks[i]) ? follow(*chunks[i].sequence) : nullptr;
    if (track == nullptr) continue;
    indexes.push_back(i);
    tracks.push_back(track);
  }
  const DraftPolicy::Plan planned = plan(chunks, tracks);

  // Steps overlap while nothing is drafted, and then the first plan only ends the overlap.
  bool is_overlapped = false;
  for (const Chunk& chunk : chunks) {
    is_overlapped |= chunk.sequence->is_in_flight;
    chunk.sequence->is_drafting = !policy_ || !planned.chosen.empty();
  }
  std::vector<Track*> chosen;
  for (const int i : planned.chosen) {
    if (!is_overlapped) chosen.push_back(tracks[i]);
  }

  Drafts drafts(chunks.size());
  try {
    catch_up(chosen);
    if (chosen.empty()) return drafts;
    draft(chosen, planned, budget);
  } catch (const std::bad_alloc&) {
    runner_->start_over();
    return drafts;
  }
  for (const int i : planned.chosen) {
    for (const Guess& guess : tracks[i]->draft) drafts[indexes[i]].push_back(guess.token);
  }
  return drafts;
}

DraftPolicy::Plan NetworkDrafter::plan(std::span<const Chunk> chunks,
                                       std::span<Track* const> tracks) {
  if (!policy_) {
    DraftPolicy::Plan all{std::vector<int>(tracks.size()), max_draft_tokens()};
    std::iota(all.chosen.begin(), all.chosen.end(), 0);
    return all;
  }
  // A step with a prompt in it is bound by arithmetic, so further rows are not cheap.
  const auto is_prefill = [](const Chunk& chunk) { return chunk.end - chunk.begin > 1; };
  if (tracks.empty() || std::ranges::any_of(chunks, is_prefill)) return {};
  std::vector<DraftPolicy::Candidate> candidates;
  for (const Track* track : tracks) {
    candidates.push_back({kind_of(track->sequence()),
                          is_behind(*track) ? runner_->num_behind(*track) : 0,
                          expect_tokens_left(track->sequence())});
  }
  return policy_->plan(static_cast<int>(chunks.size()), candidates);
}

// A model makes one pass between steps, so that a long prompt does not stall other sequences. A
// head makes as many as it needs to free the target's states.
void NetworkDrafter::catch_up(std::span<Track* const> chosen) {
  const bool is_head = runner_->shape().is_head();
  std::vector<Track*> lagging;
  std::ranges::copy_if(chosen, std::back_inserter(lagging),
                       [&](const Track* track) { return is_behind(*track); });
  if (is_head) {
    int num_idle_rows = 0;
    for (const Track* track : runner_->tracks()) {
      if (std::ranges::count(chosen, track) == 0) num_idle_rows += runner_->num_behind(*track);
    }
    // All of them, since older tracks fill the prefix that the target let later ones share.
    if (!lagging.empty() || num_idle_rows >= kLazyHeadRows) {
      lagging.assign(runner_->tracks().begin(), runner_->tracks().end());
    }
  }
  if (lagging.empty()) return;

  const Clock::time_point start = Clock::now();
  int num_rows = 0;
  for (bool is_done = false; !is_done;) {
    const int count = runner_->catch_up(lagging);
    num_rows += count;
    is_done = !is_head || count < runner_->limits().max_pass_tokens;
  }
  if (!policy_) return;
  if (!chosen.empty()) runner_->wait();
  policy_->record_catch_up(num_rows, seconds_between(start, Clock::now()));
}

void NetworkDrafter::draft(std::span<Track* const> chosen, const DraftPolicy::Plan& plan,
                           int budget) {
  std::vector<Track*> ready;
  for (Track* track : chosen) {
    track->draft.clear();
    if (!is_behind(*track)) ready.push_back(track);
  }
  if (ready.empty()) return;
  const Clock::time_point start = Clock::now();
  const int depth = std::min(plan.max_depth, budget / static_cast<int>(ready.size()));
  const int num_passes = runner_->draft(ready, depth, [&](std::vector<Track*>& open) {
    if (policy_) prune(plan, open);
  });
  if (!policy_) return;
  policy_->record_passes(plan.num_sequences, num_passes, seconds_between(start, Clock::now()));
}

// Keeps the likeliest drafts, as many as pay together.
void NetworkDrafter::prune(const DraftPolicy::Plan& plan, std::vector<Track*>& tracks) const {
  const auto next_chance = [&](const Track* track) {
    const DraftPolicy::Kind kind = kind_of(track->sequence());
    double chance = policy_->acceptance(kind);
    for (const Guess& guess : track->draft) chance *= policy_->acceptance(kind, guess.confidence);
    return chance;
  };
  std::ranges::sort(tracks, std::greater<>(), next_chance);
  double num_tokens = 0.0;
  for (const Track* track : tracks) num_tokens += next_chance(track);
  while (!tracks.empty() &&
         !policy_->pays_to_go_on(plan, num_tokens, static_cast<int>(tracks.size()))) {
    num_tokens -= next_chance(tracks.back());
    tracks.pop_back();
  }
}

void NetworkDrafter::tap(std::span<const Chunk> chunks, Step& step) {
  if (!runner_->shape().is_head()) return;
  std::vector<Track*> tracks;
  for (const Chunk& chunk : chunks) tracks.push_back(follow(*chunk.sequence));
  if (std::ranges::count(tracks, nullptr) == std::ssize(tracks)) return;
  runner_->tap(chunks, tracks, step);
  num_tapped_prompt_rows_ += step.rows.count() - step.output_rows.count();
}

void NetworkDrafter::record_draft(Sequence& sequence, int num_accepted) {
  if (!policy_) return;
  const std::vector<Guess>& draft = static_cast<const Track&>(*sequence.draft_state).draft;
  for (int i = 0; i < std::min(num_accepted + 1, sequence.num_draft_tokens); ++i) {
    policy_->record_token(kind_of(sequence), draft[i].confidence, i < num_accepted);
  }
}

void NetworkDrafter::record_step(const StepTime& time) {
  const int num_rows = std::min(std::exchange(num_tapped_prompt_rows_, 0), time.num_tokens);
  if (!policy_) return;
  policy_->charge(runner_->shape().tap_cost * time.seconds * num_rows / time.num_tokens);
  policy_->record_step(time);
}

}  // namespace graft
