#pragma once

#include <span>
#include <vector>

#include "backend/operands.h"

// How matmuls and attention are split into thread-pool tasks. The split changes no result, so it
// may depend on the number of threads: tasks are as large as they can be with several per thread.

namespace graft::cpu {

// Tile limits, chosen so that a tile's activations fit in L2 and its sums roughly fit in L1.
inline constexpr int kMaxChunkTokens = 132;
inline constexpr int kMaxTileSums = 64 * kMaxChunkTokens;

struct MatmulSize {
  int num_tokens;
  int num_panels;
};

// Tokens [begin, end) by some panels of one matmul.
struct Tile {
  int product;
  int begin;
  int end;
  int first_panel;
  int num_panels;
};

std::vector<Tile> split_matmuls(std::span<const MatmulSize> products, int num_threads);

// Consecutive tokens of a sequence that lie in one block, and the spans of keys that they see.
struct Run {
  const SequenceSpan* sequence;
  int first_row;
  int first_index;
  int num_tokens;
  int num_spans;
};

// A range of one run's key spans. It becomes one task for each KV head.
struct RunShare {
  int run;
  int first_span;
  int num_spans;
};

struct AttentionSplit {
  std::vector<Run> runs;
  std::vector<RunShare> shares;  // the longest first, so that the threads end together
  std::vector<int> shared_runs;  // those with more than one share
};

AttentionSplit split_attention(const AttentionOp& op, int num_kv_heads, int num_threads);

}  // namespace graft::cpu
