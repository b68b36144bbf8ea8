#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/operands.h"

namespace graft {

// The two passes over a whole vocabulary that are worth vectorizing.
struct LogitsMath {
  // The largest value, or NaN if any is NaN.
  float (*max)(const float* x, int count);
  // out = exp((x - shift) * factor), where x <= shift. Returns the sum.
  double (*exp_sum)(const float* x, int count, float shift, float factor, float* out);
};

// Chooses and scores tokens. It keeps scratch memory and no other state.
class Sampler {
 public:
  explicit Sampler(LogitsMath math) : math_(math) {}

  Sampled sample(std::span<const float> logits, const SampleOp& op);

  // Each token's unnormalized sampling probability, for a temperature above zero.
  std::span<const float> weights(std::span<const float> logits, const SampleOp& op);

 private:
  std::span<const float> mask(std::span<const float> logits, std::span<const std::uint32_t> words);
  std::span<const float> adjust(std::span<const float> logits, const SampleOp& op);
  void penalize(const SampleOp& op);
  // Fills weights_ with the unnormalized probabilities. Returns the lowest logit that top_k keeps.
  float weigh(std::span<const float> logits, float best, const SamplingParams& params);
  void keep_nucleus(float top_p);
  [[nodiscard]] TokenId draw(const SampleOp& op) const;
  std::span<const float> processed_logits(std::span<const float> logits, float lowest,
                                          const SamplingParams& params);
  void score(std::span<const float> logits, const SampleOp& op, TokenLogprobs& token);
  [[nodiscard]] float max_of(std::span<const float> values) const;
  std::span<const TokenId> best_ids(std::span<const float> values, int count);

  LogitsMath math_;
  std::vector<float> masked_;
  std::vector<float> adjusted_;
  std::vector<float> weights_;
  std::vector<TokenId> ids_;
  std::vector<int> counts_;  // for each token; all 0 between calls
};

}  // namespace graft
