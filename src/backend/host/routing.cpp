#include "backend/host/routing.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

namespace graft {

void pick_experts(std::span<const float> logits, RouterScore score, std::span<int> experts,
                  std::span<float> weights) {
  if (std::ranges::any_of(logits, [](float logit) { return std::isnan(logit); })) {
    std::iota(experts.begin(), experts.end(), 0);
    std::ranges::fill(weights, std::numeric_limits<float>::quiet_NaN());
    return;
  }
  std::vector<int> all(logits.size());
  std::iota(all.begin(), all.end(), 0);
  std::partial_sort_copy(all.begin(), all.end(), experts.begin(), experts.end(), [&](int a, int b) {
    return logits[a] != logits[b] ? logits[a] > logits[b] : a < b;
  });
  if (score == RouterScore::kSigmoid) {
    std::ranges::transform(experts, weights.begin(),
                           [&](int expert) { return 1 / (1 + std::exp(-logits[expert])); });
    return;
  }
  const auto mass = [&](int expert) { return std::exp(logits[expert] - logits[experts.front()]); };
  float total = 0;
  for (const int expert : score == RouterScore::kSoftmax ? all : experts) total += mass(expert);
  std::ranges::transform(experts, weights.begin(),
                         [&](int expert) { return mass(expert) / total; });
}

}  // namespace graft
