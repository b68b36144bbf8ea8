#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "engine/scheduling/sequence.h"

namespace graft {

struct Guess {
  TokenId token = 0;
  float confidence = 0.0F;  // the network's probability for it, before any sampling parameter
};

// Picks draft tokens as the target will pick its own: with the request's parameters, and the random
// number of that position. Where the two agree on the distribution, they agree on the token.
class DraftSampler {
 public:
  struct Row {
    const Sequence* sequence = nullptr;
    std::span<const Guess> draft;  // so far
  };

  struct Result {
    std::optional<Guess> guess;  // unset if the request allows none of the network's tokens
    bool is_finite = true;
  };

  // `token_of_logit` is DraftShape's, and must outlive this. `vocab_size` is the target's. With
  // `is_greedy`, the temperature is always 0.
  DraftSampler(Backend& backend, std::span<const TokenId> token_of_logit, int vocab_size,
               bool is_greedy)
      : backend_(backend),
        token_of_logit_(token_of_logit),
        mapped_width_(token_of_logit.empty() ? 0 : std::ranges::max(token_of_logit) + 1),
        vocab_size_(vocab_size),
        is_greedy_(is_greedy) {}

  // Waits for the results.
  std::vector<Result> sample(Tensor logits, std::span<const Row> rows);

 private:
  [[nodiscard]] int vocab_size_of(const Sequence& sequence) const;
  Tensor in_vocabulary(Tensor logits, int width);

  Backend& backend_;
  std::span<const TokenId> token_of_logit_;
  int mapped_width_;  // one more than the largest token that a logit maps to
  int vocab_size_;
  bool is_greedy_;
  std::unique_ptr<OwnedTensor> impossible_;  // one row of -inf
};

}  // namespace graft
