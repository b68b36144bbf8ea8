#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "graft/request.h"

namespace graft {

using TokenMask = std::vector<std::uint32_t>;

// What the caller has received of one choice, so that another replica can take over unnoticed. That
// replica computes the choice from the start, and the tokens that it repeats are checked and
// dropped. Old masks are not kept: a constrained choice is led along its tokens by masks that allow
// one each, which changes no later draw.
class Delivery {
 public:
  Delivery(RequestId id, bool is_constrained) : id_(id), is_constrained_(is_constrained) {}

  // Returns the part of a replica's output that is new, if any. If the replica contradicts what has
  // been delivered, that is an Output with kError.
  std::optional<Output> pass(Output output);
  // The choice's last Output, if no replica gives it.
  [[nodiscard]] Output ending(FinishReason reason, std::string error = {}) const;

  // The next outputs come from a replica that starts from the prompt.
  void start_over();

  // As Engine::allow_tokens.
  void allow_tokens(TokenMask mask);
  // The mask that the replica needs now, if that is known and has not been taken.
  std::optional<TokenMask> take_mask();

 private:
  using Clock = std::chrono::steady_clock;

  RequestId id_;
  Clock::time_point arrival_time_ = Clock::now();
  std::vector<TokenId> tokens_;   // delivered
  std::size_t num_received_ = 0;  // from the present replica
  int num_cached_tokens_ = 0;     // this and the next are as first delivered
  double queued_seconds_ = 0.0;

  bool is_constrained_;
  std::optional<std::size_t> lifted_at_;  // the first token that is free of the constraint
  std::optional<TokenMask> next_mask_;    // for the token after tokens_
  bool is_mask_taken_ = false;            // for the replica's next token
};

}  // namespace graft
