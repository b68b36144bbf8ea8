#pragma once

#include "backend/backend.h"
#include "layers/head_shape.h"

namespace graft {

// Bidirectional attention without a KV cache. The rows are divided into consecutive groups of
// `tokens_per_group`, such as images or tiles, and each token attends to its whole group.
Tensor attend_within(Backend& backend, Tensor q, Tensor k, Tensor v, const HeadShape& heads,
                     int tokens_per_group, float scale);

}  // namespace graft
