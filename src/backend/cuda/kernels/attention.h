#pragma once

#include <cstdint>

#include "backend/cuda/kernels/kv_cache.h"

namespace graft::cuda {

// Keys [begin, end) of a sequence.
struct KeyRange {
  const std::int32_t* blocks;  // the block table, starting at the entry that holds key `begin`
  int begin;
  int end;

  [[nodiscard]] constexpr const std::int32_t* entry_of(int key) const {
    return blocks + (key / kPageTokens - begin / kPageTokens);
  }
};

// As WholeAttentionOp::distance_bias.
struct DistanceBias {
  const float* values;                // null, or [query heads, 2 * max_distance + 1]
  const std::int32_t* query_indexes;  // each token's index in its sequence
  int max_distance;

  [[nodiscard]] constexpr float of(int query_head, int distance) const {
    const int above = distance < -max_distance ? -max_distance : distance;
    const int clamped = above > max_distance ? max_distance : above;
    return values[query_head * (2 * max_distance + 1) + max_distance + clamped];
  }
};

inline constexpr int kPlainAttentionThreads = 32;

// Arguments of attend_plain, which runs one single-warp thread block per token and query head.
struct AttentionArgs {
  CacheView cache;
  const float* q;           // [tokens, cache.num_heads, group_size, cache.head_dim]
  float* out;               // likewise, with cache.value_dim() channels
  const KeyRange* visible;  // for each token; empty if it is in no sequence
  int group_size;
  float scale;
  float score_cap;     // 0 for none
  const float* sinks;  // null, or [tokens, cache.num_heads, group_size]
  DistanceBias bias;
};

inline constexpr int kAttentionThreads = 128;
inline constexpr int kWarpRows = 16;
// Keys are split into spans at the multiples of kSpanKeys. Softmax is computed per span, and the
// spans' results are then merged.
inline constexpr int kSpanKeys = 512;
// Pipeline depths: the number of key or value tiles that shared memory holds.
inline constexpr int kShallowStages = 2;
inline constexpr int kDeepStages = 4;

inline constexpr int kMaxTiledValueDim = 512;

// The sizes of the tensor-core kernel for heads of up to `dim` channels.
struct AttentionTiling {
  int dim;

  // The kernel for larger heads takes only a latent cache, whose values it finds in the keys' tile.
  [[nodiscard]] constexpr bool has_value_tiles() const { return dim <= kMaxTiledValueDim; }
  [[nodiscard]] constexpr int value_dim() const {
    return has_value_tiles() ? dim : kMaxTiledValueDim;
  }
  // A tile of keys or values takes at most 19 KiB.
  [[nodiscard]] constexpr int tile_keys() const { return dim <= 128 ? 64 : 8192 / value_dim(); }
  // A warp has registers for 256 output channels, so two warps split the channels of a larger head.
  [[nodiscard]] constexpr int warps_per_row() const { return dim <= 256 ? 1 : 2; }
  [[nodiscard]] constexpr int max_rows() const { return 4 * kWarpRows / warps_per_row(); }
  // An odd number of 16-byte chunks, so that any 8 consecutive rows start in different banks.
  [[nodiscard]] constexpr int row_bytes() const { return 2 * dim + 16; }
  [[nodiscard]] constexpr int tile_bytes() const { return tile_keys() * row_bytes(); }

  // Shared memory layout: a score factor per query row, a KV scale per stage and key, the stages'
  // tiles, and the queries.
  [[nodiscard]] constexpr int scales_offset() const { return 4 * max_rows(); }
  [[nodiscard]] constexpr int stages_offset() const {
    return scales_offset() + 4 * kDeepStages * tile_keys();
  }
  [[nodiscard]] constexpr int queries_offset(int num_stages) const {
    return stages_offset() + num_stages * tile_bytes();
  }
};

// The work of one thread block for one KV head. A row is a pair of a token and a query head of that
// KV head, numbered token * group_size + query head. A task's rows belong to one sequence.
//
// The keys of these rows may be split into parts (split-KV), with one task per part. The first part
// may cover any number of spans, and each later part covers exactly one.
struct AttentionTask {
  KeyRange keys;
  int first_row;
  int num_rows;  // 0 in a task that only pads the grid
  int part;
  int num_parts;
  // If num_parts > 1, each part writes its result to the [head, part, row, partial_floats] array at
  // partials[first_partial], and then increments counters[first_counter + head].
  int first_counter;
  int first_partial;
};

// The size of a row's partial result: the weighted sum of values, the maximum score, the sum of the
// softmax weights, and 2 floats of padding.
constexpr int partial_floats(int value_dim) { return value_dim + 4; }

// Arguments of attend_32 to attend_576, which run one thread block per task and KV head. head_dim
// and value_dim() must be multiples of 8, and `common.out` aligned to 16 bytes.
struct TiledAttentionArgs {
  AttentionArgs common;
  const AttentionTask* tasks;
  float* partials;
  int* counters;
  int num_stages;
};

}  // namespace graft::cuda
