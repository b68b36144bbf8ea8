#pragma once

#include "backend/backend.h"
#include "pooling/plan.h"
#include "pooling/sentence_files.h"

// These throw CheckpointError.

namespace graft {

// The plan of the modules after the Transformer, of which there must be some. With no backend, the
// files of weights are not read, and the plan must not be run.
PoolingPlan plan_sentence_modules(const PoolingBasis& basis, const SentenceFiles& files,
                                  const Backend* backend);

// Adds prompts, lowercasing, a cross-encoder's activation and the like.
void apply_sentence_settings(const SentenceFiles& files, PoolingPlan& plan);

}  // namespace graft
