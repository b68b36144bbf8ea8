#include "engine/speculation/lookup_drafter.h"

#include <algorithm>
#include <functional>

namespace graft {
namespace {

struct LookupState final : DraftState {
  explicit LookupState(const LookupSettings& settings) : lookup(settings) {}

  PromptLookup lookup;
};

struct Candidate {
  DraftToken draft;
  std::size_t chunk = 0;
};

std::vector<Candidate> gather_candidates(std::span<const Chunk> chunks,
                                         const LookupSettings& settings) {
  std::vector<Candidate> candidates;
  for (std::size_t i = 0; i < chunks.size(); ++i) {
    Sequence& sequence = *chunks[i].sequence;
    sequence.is_drafting = sequence.takes_drafts;
    if (!can_take_draft(chunks[i])) continue;
    if (!sequence.draft_state) sequence.draft_state = std::make_unique<LookupState>(settings);
    PromptLookup& lookup = static_cast<LookupState&>(*sequence.draft_state).lookup;
    int num_drafted = 0;
    for (const DraftToken& draft : lookup.propose(sequence.tokens)) {
      if (!can_follow(sequence, num_drafted++, draft.token)) break;
      candidates.push_back({draft, i});
    }
  }
  return candidates;
}

}  // namespace

Drafts LookupDrafter::propose(std::span<const Chunk> chunks, int budget) {
  std::vector<Candidate> candidates = gather_candidates(chunks, settings_);
  Drafts drafts(chunks.size());
  if (candidates.empty()) return drafts;
  // Acceptance probability never rises along a draft, so a stable sort keeps each draft in order.
  std::ranges::stable_sort(candidates, std::greater<>(),
                           [](const Candidate& candidate) { return candidate.draft.acceptance; });

  // Add a draft token only if its acceptance probability exceeds yield / cost, the step's expected
  // tokens per row. Reading the weights adds rows_per_weight_read / chunks.size() to the cost. The
  // ratio nears 1 as the step fills, so a busy engine drafts only near-certain tokens.
  double yield = 0.0;
  for (const Chunk& chunk : chunks) yield += chunk.end - chunk.begin;
  double cost = yield + rows_per_weight_read_ / static_cast<double>(chunks.size());
  for (const Candidate& candidate : candidates) {
    if (budget-- <= 0 || candidate.draft.acceptance * cost <= yield) break;
    drafts[candidate.chunk].push_back(candidate.draft.token);
    yield += candidate.draft.acceptance;
    ++cost;
  }
  return drafts;
}

}  // namespace graft
