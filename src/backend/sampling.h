#pragma once

#include <algorithm>
#include <cstdint>

#include "backend/operands.h"

// The interpretation of sampling parameters that all backends share.

namespace graft {

// Mixes a counter into a seed. Nearby inputs give unrelated results.
constexpr std::uint64_t mix_seed(std::uint64_t seed, std::uint64_t counter) {
  // SplitMix64's finalizer, applied to the seed first so that no two streams overlap.
  const auto scramble = [](std::uint64_t z) {
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ULL;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBULL;
    return z ^ (z >> 31);
  };
  return scramble(scramble(seed) + (counter + 1) * 0x9E3779B97F4A7C15ULL);
}

// The number in [0, 1) that decides a row's draw. It is a multiple of 2^-53.
inline double uniform_of(const SampleOp& op) {
  const std::uint64_t bits = mix_seed(mix_seed(op.seed, op.choice_index), op.output.size());
  return static_cast<double>(bits >> 11) * 0x1p-53;
}

// The thresholds in is_greedy() and temperature_of() are vLLM's.
inline bool is_greedy(const SamplingParams& params) { return params.temperature < 1e-5F; }

inline float temperature_of(const SamplingParams& params) {
  return std::max(params.temperature, 0.01F);
}

inline bool has_top_k(const SamplingParams& params, int vocab_size) {
  return params.top_k > 0 && params.top_k < vocab_size;
}

inline bool has_penalties(const SamplingParams& params) {
  return params.repetition_penalty != 1.0F || params.frequency_penalty != 0.0F ||
         params.presence_penalty != 0.0F;
}

// Whether anything but the mask may change a logit before a token is chosen.
inline bool adjusts_logits(const SampleOp& op) {
  const SamplingParams& params = *op.params;
  return !params.allowed_token_ids.empty() || !params.bad_words.empty() || !op.banned.empty() ||
         !params.logit_bias.empty() || has_penalties(params);
}

}  // namespace graft
