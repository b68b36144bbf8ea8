#include "backend/host/routing.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "base/repeatable_math.h"

namespace graft {
namespace {

float sigmoid_of(float logit) { return 1 / (1 + repeatable::exp(-logit)); }

std::vector<int> indexes_below(std::size_t count) {
  std::vector<int> indexes(count);
  std::iota(indexes.begin(), indexes.end(), 0);
  return indexes;
}

// Fills `best` with the candidates whose keys are largest. Ties go to the lower index.
void keep_best(std::span<const int> candidates, std::span<const float> keys, std::span<int> best) {
  std::partial_sort_copy(
      candidates.begin(), candidates.end(), best.begin(), best.end(),
      [&](int a, int b) { return keys[a] != keys[b] ? keys[a] > keys[b] : a < b; });
}

std::vector<int> experts_of_open_groups(std::span<const float> selection_scores,
                                        const RouterSpec& router) {
  const int group_size = static_cast<int>(selection_scores.size()) / router.num_groups;
  std::vector<float> sums(router.num_groups);
  for (int group = 0; group < router.num_groups; ++group) {
    float best = -std::numeric_limits<float>::infinity();
    float second = best;
    for (const float merit : selection_scores.subspan(product(group, group_size), group_size)) {
      second = std::max(second, std::min(best, merit));
      best = std::max(best, merit);
    }
    sums[group] = group_size > 1 ? best + second : best;
  }
  std::vector<int> open(router.num_open_groups);
  keep_best(indexes_below(sums.size()), sums, open);
  std::vector<int> experts;
  for (const int group : open) {
    for (int i = 0; i < group_size; ++i) experts.push_back(group * group_size + i);
  }
  return experts;
}

void score_picks(std::span<const float> logits, RouterScore score, std::span<const int> all,
                 std::span<const int> picked, std::span<float> scores) {
  if (score == RouterScore::kSigmoid || score == RouterScore::kSigmoidOfPicked) {
    std::ranges::transform(picked, scores.begin(), [&](int e) { return sigmoid_of(logits[e]); });
    if (score == RouterScore::kSigmoid) return;
    // The small term is DeepSeek-V3's, for a row whose scores all underflow.
    const float total = std::accumulate(scores.begin(), scores.end(), 0.0F) + 1e-20F;
    for (float& each : scores) each /= total;
    return;
  }
  const std::span<const int> rivals = score == RouterScore::kSoftmax ? all : picked;
  const float largest = logits[std::ranges::max(rivals, {}, [&](int e) { return logits[e]; })];
  const auto mass = [&](int expert) { return repeatable::exp(logits[expert] - largest); };
  float total = 0;
  for (const int expert : rivals) total += mass(expert);
  std::ranges::transform(picked, scores.begin(), [&](int expert) { return mass(expert) / total; });
}

}  // namespace

void pick_experts(std::span<const float> logits, const RouterSpec& router,
                  std::span<const float> selection_bias, std::span<int> experts,
                  std::span<float> weights) {
  if (std::ranges::any_of(logits, [](float logit) { return std::isnan(logit); })) {
    std::iota(experts.begin(), experts.end(), 0);
    std::ranges::fill(weights, std::numeric_limits<float>::quiet_NaN());
    return;
  }
  const bool closes_groups = router.num_open_groups < router.num_groups;
  std::vector<float> selection_scores;
  if (closes_groups || !selection_bias.empty()) {
    for (std::size_t i = 0; i < logits.size(); ++i) {
      selection_scores.push_back(sigmoid_of(logits[i]) +
                                 (selection_bias.empty() ? 0 : selection_bias[i]));
    }
  }
  const std::span<const float> keys = selection_bias.empty() ? logits : selection_scores;
  const std::vector<int> all = indexes_below(logits.size());
  if (closes_groups) {
    keep_best(experts_of_open_groups(selection_scores, router), keys, experts);
  } else {
    keep_best(all, keys, experts);
  }
  score_picks(logits, router.score, all, experts, weights);
  for (float& weight : weights) weight *= router.scale;
}

}  // namespace graft
