#pragma once

#include <cstdint>

namespace graft {

enum class Activation : std::uint8_t { kSilu, kGelu, kGeluTanh, kSigmoid, kTanh };

}  // namespace graft
