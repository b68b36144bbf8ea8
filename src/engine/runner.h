#pragma once

#include <span>
#include <vector>

#include "cache/kv_cache.h"
#include "engine/sequence.h"
#include "models/model.h"

namespace graft {

// Logits are computed for this many rows at a time, which bounds their memory.
inline constexpr int kLogitRows = 128;

// The outcome at one wanted position: the next token, the score of the prompt's next token, or a
// classifier's label logits.
struct Prediction {
  Sequence* sequence = nullptr;
  bool is_prompt_token = false;
  Sampled sampled;
  std::vector<float> label_logits;
};

// Computes the chunks in one forward pass. A sequence's predictions come together and in order.
std::vector<Prediction> run_step(std::vector<Chunk> chunks, const Model& model, Backend& backend,
                                 KvCache& cache);

}  // namespace graft
