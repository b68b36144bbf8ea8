#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace graft {

// How the hidden states of an input's tokens become one vector.
enum class PoolingMode : std::uint8_t {
  kFirst,
  kMax,
  kMean,
  kMeanSqrtLength,  // the sum over the square root of the number of tokens
  kWeightedMean,    // token i weighs i + 1
  kLast,
};

// As sentence-transformers calls them, in the order above.
inline constexpr std::array<std::string_view, 6> kPoolingModeNames = {
    "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"};

}  // namespace graft
