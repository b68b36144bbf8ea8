#pragma once

#include <span>
#include <vector>

#include "backend/operands.h"

// How products and attention are cut into tasks. A cut changes no result, so it can follow the
// number of threads: tasks are large while that leaves each thread several.

namespace graft::cpu {

// A tile's tokens keep their activations in the second-level cache, and its sums near the first.
inline constexpr int kMaxChunkTokens = 132;
inline constexpr int kMaxTileSums = 64 * kMaxChunkTokens;

struct ProductSize {
  int num_tokens;
  int num_panels;
};

// Tokens [begin, end) by some panels of one product.
struct Tile {
  int product;
  int begin;
  int end;
  int first_panel;
  int num_panels;
};

std::vector<Tile> split_products(std::span<const ProductSize> products, int num_threads);

// Consecutive tokens of a sequence that lie in one block, and the spans of keys that they see.
struct Run {
  const SequenceSpan* sequence;
  int first_row;
  int first_index;
  int num_tokens;
  int num_spans;
};

// Some of a run's spans. Each KV head makes one task of it.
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
