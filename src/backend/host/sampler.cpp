#include "backend/host/sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "backend/sampling.h"
#include "base/repeatable_math.h"

namespace graft {
namespace {

constexpr float kImpossible = -std::numeric_limits<float>::infinity();
constexpr float kLargest = std::numeric_limits<float>::max();

int size_of(std::span<const float> values) { return static_cast<int>(values.size()); }

// Orders token ids from the best value down, and equal values by id.
auto better_in(std::span<const float> values) {
  return [values](TokenId a, TokenId b) {
    return values[a] > values[b] || (values[a] == values[b] && a < b);
  };
}

// Calls visit(id, count) for each distinct id of the lists. `counts` is all 0 before and after.
template <class Visit>
void count_ids(std::initializer_list<std::span<const TokenId>> lists, std::span<int> counts,
               const Visit& visit) {
  for (const auto ids : lists) {
    for (const TokenId id : ids) ++counts[id];
  }
  for (const auto ids : lists) {
    for (const TokenId id : ids) {
      if (counts[id] > 0) visit(id, static_cast<float>(std::exchange(counts[id], 0)));
    }
  }
}

}  // namespace

Sampled Sampler::sample(std::span<const float> logits, const SampleOp& op) {
  const float raw_best = max_of(logits);
  if (!std::isfinite(raw_best)) return {Sampled::Status::kNotFinite};

  Sampled result;
  std::span<const float> scored = mask(logits, op.mask);
  if (op.known_token) {
    result.token.token_id = *op.known_token;
  } else {
    const auto adjusted = adjust(scored, op);
    const float best = adjusted.data() == logits.data() ? raw_best : max_of(adjusted);
    if (!std::isfinite(best)) return {Sampled::Status::kNothingAllowed};
    const bool scores_processed = op.num_top_logprobs && op.logprobs_mode.is_processed;
    if (is_greedy(*op.params)) {
      result.token.token_id =
          static_cast<TokenId>(std::ranges::find(adjusted, best) - adjusted.begin());
      if (scores_processed) scored = adjusted;
    } else {
      const float lowest = weigh(adjusted, best, *op.params);
      result.token.token_id = draw(op);
      if (scores_processed) scored = processed_logits(adjusted, lowest, *op.params);
    }
  }
  if (op.num_top_logprobs) score(scored, op, result.token);
  return result;
}

std::span<const float> Sampler::weights(std::span<const float> logits, const SampleOp& op) {
  const auto adjusted = adjust(mask(logits, op.mask), op);
  weigh(adjusted, max_of(adjusted), *op.params);
  return weights_;
}

float Sampler::max_of(std::span<const float> values) const {
  return math_.max(values.data(), size_of(values));
}

std::span<const float> Sampler::mask(std::span<const float> logits,
                                     std::span<const std::uint32_t> words) {
  if (words.empty()) return logits;
  masked_.assign(logits.size(), kImpossible);
  for (std::size_t id = 0; id < std::min(logits.size(), words.size() * 32); ++id) {
    if ((words[id / 32] >> id % 32 & 1U) != 0) masked_[id] = logits[id];
  }
  return masked_;
}

std::span<const float> Sampler::adjust(std::span<const float> logits, const SampleOp& op) {
  const SamplingParams& params = *op.params;
  if (!adjusts_logits(op)) return logits;
  if (params.allowed_token_ids.empty()) {
    adjusted_.assign(logits.begin(), logits.end());
  } else {
    adjusted_.assign(logits.size(), kImpossible);
    for (const TokenId id : params.allowed_token_ids) adjusted_[id] = logits[id];
  }
  for (const std::vector<TokenId>& word : params.bad_words) {
    const auto start = std::span(word).first(word.size() - 1);
    if (start.size() <= op.output.size() &&
        std::ranges::equal(start, op.output.last(start.size()))) {
      adjusted_[word.back()] = kImpossible;
    }
  }
  for (const TokenId id : op.banned) {
    if (id >= 0 && id < size_of(logits)) adjusted_[id] = kImpossible;
  }
  for (const auto& [id, bias] : params.logit_bias) adjusted_[id] += bias;
  if (has_penalties(params)) penalize(op);
  return adjusted_;
}

void Sampler::penalize(const SampleOp& op) {
  const SamplingParams& params = *op.params;
  counts_.resize(adjusted_.size());
  if (const float penalty = params.repetition_penalty; penalty != 1.0F) {
    count_ids({op.prompt, op.output}, counts_, [&](TokenId id, float /*count*/) {
      float& logit = adjusted_[id];
      if (logit == kImpossible) return;
      logit = std::clamp(logit > 0 ? logit / penalty : logit * penalty, -kLargest, kLargest);
    });
  }
  count_ids({op.output}, counts_, [&](TokenId id, float count) {
    adjusted_[id] -= params.frequency_penalty * count + params.presence_penalty;
  });
}

float Sampler::weigh(std::span<const float> logits, float best, const SamplingParams& params) {
  weights_.resize(logits.size());
  math_.exp_sum(logits.data(), size_of(logits), best, 1.0F / temperature_of(params),
                weights_.data());

  const bool cuts_by_rank = has_top_k(params, size_of(logits));
  const float kth = cuts_by_rank ? logits[best_ids(logits, params.top_k).back()] : kImpossible;
  if (cuts_by_rank || params.min_p > 0) {
    for (std::size_t id = 0; id < logits.size(); ++id) {
      // The best token's weight is 1, so min_p can be compared with a weight directly.
      weights_[id] = logits[id] < kth || weights_[id] < params.min_p ? 0.0F : weights_[id];
    }
  }
  if (params.top_p < 1.0F) keep_nucleus(params.top_p);
  return kth;
}

void Sampler::keep_nucleus(float top_p) {
  const double total = std::accumulate(weights_.begin(), weights_.end(), 0.0);
  // Tokens below this weight sum to less than (1 - top_p) * total, so drop them without sorting.
  const double negligible = (1.0 - top_p) * total / static_cast<double>(weights_.size());
  ids_.clear();
  for (TokenId id = 0; id < size_of(weights_); ++id) {
    if (weights_[id] >= negligible) {
      ids_.push_back(id);
    } else {
      weights_[id] = 0.0F;
    }
  }
  std::ranges::sort(ids_, better_in(weights_));
  double before = 0.0;
  for (const TokenId id : ids_) {
    if (before >= top_p * total) weights_[id] = 0.0F;
    before += weights_[id];
  }
}

TokenId Sampler::draw(const SampleOp& op) const {
  const double target = uniform_of(op) * std::accumulate(weights_.begin(), weights_.end(), 0.0);
  double reached = 0.0;
  TokenId chosen = 0;
  for (TokenId id = 0; id < size_of(weights_) && reached <= target; ++id) {
    if (weights_[id] > 0.0F) chosen = id;
    reached += weights_[id];
  }
  return chosen;
}

// The logits after temperature, top_k, min_p and top_p, consistent with weigh(). With top_k alone,
// a token whose weight merely underflowed to 0 keeps its logit.
std::span<const float> Sampler::processed_logits(std::span<const float> logits, float lowest,
                                                 const SamplingParams& params) {
  const bool cuts_by_weight = params.min_p > 0 || params.top_p < 1.0F;
  const float temperature = temperature_of(params);
  adjusted_.resize(logits.size());
  for (std::size_t id = 0; id < logits.size(); ++id) {
    const bool is_cut = cuts_by_weight ? weights_[id] == 0.0F : logits[id] < lowest;
    adjusted_[id] = is_cut ? kImpossible : std::min(logits[id] / temperature, kLargest);
  }
  return adjusted_;
}

void Sampler::score(std::span<const float> logits, const SampleOp& op, TokenLogprobs& token) {
  float best = 0.0F;
  float log_total = 0.0F;
  if (!op.logprobs_mode.gives_logits) {
    weights_.resize(logits.size());
    best = max_of(logits);
    log_total = static_cast<float>(repeatable::log(
        math_.exp_sum(logits.data(), size_of(logits), best, 1.0F, weights_.data())));
  }
  const auto logprob = [&](TokenId id) { return (logits[id] - best) - log_total; };

  const float own = logits[token.token_id];
  token.logprob = logprob(token.token_id);
  token.rank = 1;
  // Two loops, so that each is vectorized.
  for (const float logit : logits.first(token.token_id)) token.rank += logit >= own ? 1 : 0;
  for (const float logit : logits.subspan(token.token_id)) token.rank += logit > own ? 1 : 0;
  for (const TokenId id : best_ids(logits, *op.num_top_logprobs)) {
    token.top_token_ids.push_back(id);
    token.top_logprobs.push_back(logprob(id));
  }
  if (op.known_token) return;
  for (const TokenId id : op.params->logprob_token_ids)
    token.chosen_logprobs.push_back(logprob(id));
}

std::span<const TokenId> Sampler::best_ids(std::span<const float> values, int count) {
  ids_.resize(std::min(count, size_of(values)));
  if (ids_.empty()) return {};
  const auto better = better_in(values);
  std::iota(ids_.begin(), ids_.end(), 0);
  std::ranges::make_heap(ids_, better);
  float worst_kept = values[ids_.front()];
  for (auto id = static_cast<TokenId>(ids_.size()); id < size_of(values); ++id) {
    if (values[id] <= worst_kept) continue;
    std::ranges::pop_heap(ids_, better);
    ids_.back() = id;
    std::ranges::push_heap(ids_, better);
    worst_kept = values[ids_.front()];
  }
  std::ranges::sort(ids_, better);
  return ids_;
}

}  // namespace graft
