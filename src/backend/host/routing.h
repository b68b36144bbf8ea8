#pragma once

#include <span>

#include "backend/operands.h"

namespace graft {

// Routes one row as `router` says. Fills `experts`, the best first, and their `weights`; both have
// router.num_picks entries. `selection_bias` is empty, or as long as `logits`.
void pick_experts(std::span<const float> logits, const RouterSpec& router,
                  std::span<const float> selection_bias, std::span<int> experts,
                  std::span<float> weights);

}  // namespace graft
