#include "engine/speculation/drafts.h"

#include <algorithm>
#include <functional>

namespace graft {
namespace {

struct Candidate {
  DraftToken draft;
  std::size_t chunk = 0;
};

std::vector<Candidate> gather_candidates(std::span<const Chunk> chunks) {
  std::vector<Candidate> candidates;
  for (std::size_t i = 0; i < chunks.size(); ++i) {
    Sequence& sequence = *chunks[i].sequence;
    const bool is_decoding = chunks[i].end == sequence.num_tokens() && !sequence.output().empty();
    if (!sequence.lookup || !is_decoding || sequence.is_constrained) continue;
    int length = sequence.num_tokens();
    for (const DraftToken& draft : sequence.lookup->propose(sequence.tokens)) {
      if (++length >= sequence.max_length || sequence.stops_at(draft.token)) break;
      candidates.push_back({draft, i});
    }
  }
  return candidates;
}

}  // namespace

std::vector<std::vector<TokenId>> choose_drafts(std::span<const Chunk> chunks, int budget,
                                                int rows_per_weight_read) {
  std::vector<Candidate> candidates = gather_candidates(chunks);
  std::vector<std::vector<TokenId>> drafts(chunks.size());
  if (candidates.empty()) return drafts;
  // Acceptance probability never rises along a draft, so a stable sort keeps each draft in order.
  std::ranges::stable_sort(candidates, std::greater<>(),
                           [](const Candidate& candidate) { return candidate.draft.acceptance; });

  // Add a draft token only if its acceptance probability exceeds yield / cost, the step's expected
  // tokens per row. Reading the weights adds rows_per_weight_read / chunks.size() to the cost. The
  // ratio nears 1 as the step fills, so a busy engine drafts only near-certain tokens.
  double yield = 0.0;
  for (const Chunk& chunk : chunks) yield += chunk.end - chunk.begin;
  double cost = yield + rows_per_weight_read / static_cast<double>(chunks.size());
  for (const Candidate& candidate : candidates) {
    if (budget-- <= 0 || candidate.draft.acceptance * cost <= yield) break;
    drafts[candidate.chunk].push_back(candidate.draft.token);
    yield += candidate.draft.acceptance;
    ++cost;
  }
  return drafts;
}

}  // namespace graft
