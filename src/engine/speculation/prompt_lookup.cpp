#include "engine/speculation/prompt_lookup.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/digest.h"

namespace graft {
namespace {

constexpr int kMaxCandidates = 64;
constexpr double kLearningRate = 1.0 / 8;

}  // namespace

std::vector<DraftToken> PromptLookup::propose(std::span<const TokenId> tokens) {
  // The first call's tokens are mostly the prompt, which says nothing about how often the model
  // copies. Index them without updating the probabilities.
  if (earlier_.size() == 1) {
    index(tokens);
    match_ = search(tokens);
  }
  while (earlier_.size() <= tokens.size()) follow(tokens.first(earlier_.size()));
  if (match_.length == 0) return {};

  // A draft that runs past the end of `tokens` wraps around to the start of `source`.
  const auto source = tokens.subspan(match_.source);
  std::vector<DraftToken> drafted;
  double acceptance = 1.0;
  for (int i = 0; i < settings_.num_speculative_tokens; ++i) {
    acceptance *= acceptance_after(match_.length + i);
    drafted.push_back({source[i % source.size()], acceptance});
  }
  return drafted;
}

// Indexes the last of `tokens`, and updates the match and its acceptance probability.
void PromptLookup::follow(std::span<const TokenId> tokens) {
  index(tokens);
  if (match_.length > 0) {
    const bool is_right = tokens[match_.source] == tokens.back();
    double& acceptance = acceptance_after(match_.length);
    acceptance += ((is_right ? 1.0 : 0.0) - acceptance) * kLearningRate;
    if (is_right) {
      match_ = {match_.source + 1, match_.length + 1};
      return;
    }
  }
  match_ = search(tokens);
}

void PromptLookup::index(std::span<const TokenId> tokens) {
  const int length = settings_.prompt_lookup_min;
  for (auto position = static_cast<int>(earlier_.size()); position <= std::ssize(tokens);
       ++position) {
    int& earlier = earlier_.emplace_back(0);
    if (position < length) continue;
    const auto ngram = tokens.subspan(position - length, length);
    earlier = std::exchange(latest_[Digest().with_bytes(std::as_bytes(ngram)).low], position);
  }
}

// Returns the longest match among the last kMaxCandidates occurrences, and on a tie the latest.
PromptLookup::Match PromptLookup::search(std::span<const TokenId> tokens) const {
  Match best;
  int position = earlier_.back();
  for (int tried = 0; position > 0 && tried < kMaxCandidates;
       ++tried, position = earlier_[position]) {
    const int most = std::min(position, settings_.prompt_lookup_max);
    int length = 0;
    while (length < most && tokens[position - 1 - length] == tokens.rbegin()[length]) ++length;
    if (length > best.length) best = {position, length};
  }
  return best;
}

double& PromptLookup::acceptance_after(int length) {
  const std::size_t num_bits = std::bit_width(static_cast<unsigned>(length));
  return acceptances_[std::min(num_bits, acceptances_.size()) - 1];
}

}  // namespace graft
