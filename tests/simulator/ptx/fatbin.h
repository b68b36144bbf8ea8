#pragma once

#include <string_view>

namespace graft::sim {

// Returns the PTX that the simulated card would run. `image` is an uncompressed fatbin, or PTX that
// ends with a zero. Throws the Fault that the real driver would give if none suits the card.
std::string_view select_ptx(const void* image);

// The number in the PTX's .target.
int target_of(std::string_view ptx);

}  // namespace graft::sim
