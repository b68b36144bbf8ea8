#pragma once

#include <span>
#include <vector>

#include "engine/followers.h"
#include "engine/pooling/heads.h"
#include "engine/scheduling/sequence.h"

namespace graft {

struct PooledResult {
  Sequence* sequence = nullptr;
  PooledPart part;
};

// The tokens of a chunk that are output rows of its step.
TokenRange output_tokens_of(const Chunk& chunk);

// Turns the hidden states of a step's pooling requests into their values. Sums run over an input's
// tokens in order, and continue from one chunk to the next, so chunking changes no bit.
class Pooler {
 public:
  // The references must outlive it, as must `followers` unless it is null.
  Pooler(const Model& model, const ModuleTable& modules, Backend& backend, Followers* followers)
      : heads_(model, modules), backend_(backend), followers_(followers) {}

  // `hidden` has the output rows of all the chunks, in order. Those that generate are passed over.
  // Neighbours with one adapter and task are computed together. Each result belongs to a chunk.
  Pending<std::vector<PooledResult>> launch(std::span<const Chunk> chunks, Tensor hidden);

 private:
  Pending<std::vector<PooledResult>> launch_alike(std::span<const Chunk> chunks, Tensor hidden);
  Tensor pool_inputs(std::span<const Chunk> chunks, Tensor hidden, std::vector<int>& num_rows);
  Tensor pick_tokens(std::span<const Chunk> chunks, Tensor hidden, std::vector<int>& num_rows);

  Heads heads_;
  Backend& backend_;
  Followers* followers_;
};

}  // namespace graft
