#pragma once

#include "backend/backend.h"
#include "layers/head_shape.h"

namespace graft {

// Attention with no mask and no memory: a token sees all of its group, such as an image or a tile.
// The groups are consecutive, and fill the rows.
Tensor attend_within(Backend& backend, Tensor q, Tensor k, Tensor v, const HeadShape& heads,
                     int tokens_per_group, float scale);

}  // namespace graft
