#pragma once

#include <span>

#include "backend/operands.h"

namespace graft {

// One row of Backend::route. Fills `experts` and `weights`, which are no longer than `logits`.
void pick_experts(std::span<const float> logits, RouterScore score, std::span<int> experts,
                  std::span<float> weights);

}  // namespace graft
