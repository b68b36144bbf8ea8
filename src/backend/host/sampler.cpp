#include "backend/host/sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

namespace graft {
namespace {

constexpr float kImpossible = -std::numeric_limits<float>::infinity();
// vLLM's thresholds: below the first a request is greedy, and otherwise it is at least the second.
constexpr float kGreedyTemperature = 1e-5F;
constexpr float kLowestTemperature = 0.01F;

int size_of(std::span<const float> values) { return static_cast<int>(values.size()); }

// Orders token ids from the best value down, and equal values by id.
auto better_in(std::span<const float> values) {
  return [values](TokenId a, TokenId b) {
    return values[a] > values[b] || (values[a] == values[b] && a < b);
  };
}

// Calls visit(id, count) for each distinct id.
template <class Visit>
void count_ids(std::vector<TokenId>& ids, const Visit& visit) {
  std::ranges::sort(ids);
  for (auto first = ids.begin(); first != ids.end();) {
    const auto last = std::upper_bound(first, ids.end(), *first);
    visit(*first, static_cast<float>(last - first));
    first = last;
  }
}

bool has_penalties(const SamplingParams& params) {
  return params.repetition_penalty != 1.0F || params.frequency_penalty != 0.0F ||
         params.presence_penalty != 0.0F;
}

}  // namespace

std::uint64_t mix_seed(std::uint64_t seed, std::uint64_t counter) {
  // SplitMix64's finalizer, applied to the seed first so that no two streams overlap.
  const auto scramble = [](std::uint64_t z) {
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ULL;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBULL;
    return z ^ (z >> 31);
  };
  return scramble(scramble(seed) + (counter + 1) * 0x9E3779B97F4A7C15ULL);
}

Sampled Sampler::sample(std::span<const float> logits, const SampleOp& op) {
  const float raw_best = math_.max(logits.data(), size_of(logits));
  if (!std::isfinite(raw_best)) return {Sampled::Status::kNotFinite};

  Sampled result;
  if (op.known_token) {
    result.token.token_id = *op.known_token;
  } else {
    const auto adjusted = adjust(logits, op);
    const float best =
        adjusted.data() == logits.data() ? raw_best : math_.max(adjusted.data(), size_of(adjusted));
    if (!std::isfinite(best)) return {Sampled::Status::kNothingAllowed};
    if (op.params->temperature < kGreedyTemperature) {
      result.token.token_id =
          static_cast<TokenId>(std::ranges::find(adjusted, best) - adjusted.begin());
    } else {
      weigh(adjusted, best, *op.params);
      result.token.token_id = draw(op);
    }
  }
  if (op.num_top_logprobs) score(logits, raw_best, *op.num_top_logprobs, result.token);
  return result;
}

std::span<const float> Sampler::weights(std::span<const float> logits, const SampleOp& op) {
  const auto adjusted = adjust(logits, op);
  weigh(adjusted, math_.max(adjusted.data(), size_of(adjusted)), *op.params);
  return weights_;
}

std::span<const float> Sampler::adjust(std::span<const float> logits, const SampleOp& op) {
  const SamplingParams& params = *op.params;
  if (params.allowed_token_ids.empty() && op.banned.empty() && params.logit_bias.empty() &&
      !has_penalties(params)) {
    return logits;
  }
  if (params.allowed_token_ids.empty()) {
    adjusted_.assign(logits.begin(), logits.end());
  } else {
    adjusted_.assign(logits.size(), kImpossible);
    for (const TokenId id : params.allowed_token_ids) adjusted_[id] = logits[id];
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
  ids_.assign(op.output.begin(), op.output.end());
  if (const float penalty = params.repetition_penalty; penalty != 1.0F) {
    ids_.insert(ids_.end(), op.prompt.begin(), op.prompt.end());
    count_ids(ids_, [&](TokenId id, float /*count*/) {
      constexpr float kLargest = std::numeric_limits<float>::max();
      float& logit = adjusted_[id];
      if (logit == kImpossible) return;
      logit = std::clamp(logit > 0 ? logit / penalty : logit * penalty, -kLargest, kLargest);
    });
    ids_.assign(op.output.begin(), op.output.end());
  }
  count_ids(ids_, [&](TokenId id, float count) {
    adjusted_[id] -= params.frequency_penalty * count + params.presence_penalty;
  });
}

void Sampler::weigh(std::span<const float> logits, float best, const SamplingParams& params) {
  weights_.resize(logits.size());
  const float temperature = std::max(params.temperature, kLowestTemperature);
  math_.exp_sum(logits.data(), size_of(logits), best, 1.0F / temperature, weights_.data());

  const bool has_top_k = params.top_k > 0 && params.top_k < size_of(logits);
  if (has_top_k || params.min_p > 0) {
    const float kth = has_top_k ? logits[best_ids(logits, params.top_k).back()] : kImpossible;
    for (std::size_t id = 0; id < logits.size(); ++id) {
      // The best token's weight is 1, so a weight is also a share of the best.
      weights_[id] = logits[id] < kth || weights_[id] < params.min_p ? 0.0F : weights_[id];
    }
  }
  if (params.top_p < 1.0F) keep_nucleus(params.top_p);
}

void Sampler::keep_nucleus(float top_p) {
  const double total = std::accumulate(weights_.begin(), weights_.end(), 0.0);
  // All the tokens below this weight cannot add up to the tail, so they need no sorting.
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
  const std::uint64_t bits = mix_seed(mix_seed(op.seed, op.params->choice_index), op.output.size());
  const double uniform = static_cast<double>(bits >> 11) * 0x1p-53;
  const double target = uniform * std::accumulate(weights_.begin(), weights_.end(), 0.0);
  double reached = 0.0;
  TokenId chosen = 0;
  for (TokenId id = 0; id < size_of(weights_) && reached <= target; ++id) {
    if (weights_[id] > 0.0F) chosen = id;
    reached += weights_[id];
  }
  return chosen;
}

void Sampler::score(std::span<const float> logits, float best, int num_top, TokenLogprobs& token) {
  weights_.resize(logits.size());
  const auto log_total = static_cast<float>(
      std::log(math_.exp_sum(logits.data(), size_of(logits), best, 1.0F, weights_.data())));
  const auto logprob = [&](TokenId id) { return (logits[id] - best) - log_total; };

  const float own = logits[token.token_id];
  token.logprob = logprob(token.token_id);
  token.rank = 1;
  for (TokenId id = 0; id < size_of(logits); ++id) {
    token.rank += static_cast<int>(id < token.token_id ? logits[id] >= own : logits[id] > own);
  }
  for (const TokenId id : best_ids(logits, num_top)) {
    token.top_token_ids.push_back(id);
    token.top_logprobs.push_back(logprob(id));
  }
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
