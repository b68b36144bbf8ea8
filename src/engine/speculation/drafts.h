#pragma once

#include <span>
#include <vector>

#include "engine/scheduling/sequence.h"

namespace graft {

// Returns, for each of a step's chunks, the draft tokens worth computing after it, at most `budget`
// in total. A draft stops before any token that would end its sequence. `rows_per_weight_read` is
// from BackendTraits.
std::vector<std::vector<TokenId>> choose_drafts(std::span<const Chunk> chunks, int budget,
                                                int rows_per_weight_read);

}  // namespace graft
