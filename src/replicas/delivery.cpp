#include "replicas/delivery.h"

#include <algorithm>
#include <span>
#include <utility>

namespace graft {
namespace {

constexpr const char* kDiverged =
    "A replica was lost, and the one that took this request over gave other tokens, so the reply "
    "cannot be continued. Send the request again, and check that the replicas' machines are alike.";

TokenMask allowing_only(TokenId token) {
  TokenMask mask(token / 32 + 1);
  mask.back() = std::uint32_t{1} << (token % 32);
  return mask;
}

template <class T>
void drop_first(std::vector<T>& values, std::size_t count) {
  values.erase(values.begin(), values.begin() + std::min(count, values.size()));
}

}  // namespace

std::optional<Output> Delivery::pass(Output output) {
  const auto awaited = std::span(tokens_).subspan(num_received_);
  const std::size_t num_repeated = std::min(awaited.size(), output.token_ids.size());
  const bool ends_early = !awaited.empty() && output.token_ids.size() < awaited.size() &&
                          output.finish_reason && output.finish_reason != FinishReason::kError;
  if (ends_early || !std::ranges::equal(awaited.first(num_repeated),
                                        std::span(output.token_ids).first(num_repeated))) {
    return ending(FinishReason::kError, kDiverged);
  }
  num_received_ += output.token_ids.size();
  if (!output.token_ids.empty()) is_mask_taken_ = false;
  drop_first(output.token_ids, num_repeated);
  drop_first(output.logprobs, num_repeated);
  if (output.token_ids.empty() && !output.finish_reason) return std::nullopt;

  if (tokens_.empty()) {
    num_cached_tokens_ = output.num_cached_tokens;
    queued_seconds_ = output.queued_seconds;
  } else {
    output.prompt_logprobs.clear();
    output.num_cached_tokens = num_cached_tokens_;
    output.queued_seconds = queued_seconds_;
  }
  tokens_.insert(tokens_.end(), output.token_ids.begin(), output.token_ids.end());
  next_mask_.reset();
  return output;
}

Output Delivery::ending(FinishReason reason, std::string error) const {
  const std::chrono::duration<double> age = Clock::now() - arrival_time_;
  return {.request_id = id_,
          .num_cached_tokens = num_cached_tokens_,
          .finish_reason = reason,
          .error = std::move(error),
          .queued_seconds = tokens_.empty() ? age.count() : queued_seconds_};
}

void Delivery::start_over() {
  num_received_ = 0;
  is_mask_taken_ = false;
}

void Delivery::allow_tokens(TokenMask mask) {
  if (!is_constrained_ || lifted_at_) return;
  if (mask.empty()) lifted_at_ = tokens_.size();
  next_mask_ = std::move(mask);
  if (num_received_ == tokens_.size()) is_mask_taken_ = false;
}

std::optional<TokenMask> Delivery::take_mask() {
  if (!is_constrained_ || is_mask_taken_ || (lifted_at_ && num_received_ > *lifted_at_)) {
    return std::nullopt;
  }
  std::optional<TokenMask> mask;
  if (lifted_at_ == num_received_) {
    mask.emplace();
  } else if (num_received_ < tokens_.size()) {
    mask = allowing_only(tokens_[num_received_]);
  } else {
    mask = next_mask_;
  }
  is_mask_taken_ = mask.has_value();
  return mask;
}

}  // namespace graft
