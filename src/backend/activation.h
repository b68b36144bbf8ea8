#pragma once

#include <cstdint>

namespace graft {

enum class Activation : std::uint8_t {
  kSilu,
  kGelu,
  kGeluTanh,
  kSigmoid,
  kTanh,
  kQuickGelu,  // x * sigmoid(1.702 x)
  kRelu,
  kReluSquared,  // max(x, 0)^2
  kIdentity,     // for a plain product with a multiplier
};

}  // namespace graft
