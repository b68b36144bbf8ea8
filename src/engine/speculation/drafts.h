#pragma once

#include <span>
#include <vector>

#include "engine/scheduling/sequence.h"

namespace graft {

// For each of a step's chunks, the guessed tokens that are worth computing after it: `budget` in
// all at most. None is a token after which its sequence would end. The last argument is
// that of BackendTraits.
std::vector<std::vector<TokenId>> choose_drafts(std::span<const Chunk> chunks, int budget,
                                                int rows_per_weight_read);

}  // namespace graft
