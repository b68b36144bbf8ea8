#pragma once

#include <cstdint>

#include "backend/cuda/kernels/kv_cache.h"

namespace graft::cuda {

// Keys [begin, end) of a sequence.
struct KeyRange {
  const std::int32_t* blocks;  // the block table, from the entry of `begin` on
  int begin;
  int end;

  [[nodiscard]] constexpr const std::int32_t* entry_of(int key) const {
    return blocks + (key / kPageTokens - begin / kPageTokens);
  }
};

inline constexpr int kPlainAttentionThreads = 32;

// What the kernel attend_plain takes. It has a block of one warp for each token and query head.
struct AttentionArgs {
  CacheView cache;
  const float* q;  // [tokens, cache.num_heads, group_size, cache.head_dim], as is `out`
  float* out;
  const KeyRange* visible;  // for each token; empty if it is in no sequence
  int group_size;
  float scale;
};

inline constexpr int kAttentionThreads = 128;
inline constexpr int kWarpRows = 16;
// Keys are cut into spans at the multiples of this. Each span has a softmax of its own.
inline constexpr int kSpanKeys = 512;
// How many tiles of keys or values shared memory holds.
inline constexpr int kShallowStages = 2;
inline constexpr int kDeepStages = 4;

// The sizes of the tensor-core kernel for heads of up to `dim` channels.
struct AttentionTiling {
  int dim;

  // A tile of keys or values takes at most 17 KiB.
  [[nodiscard]] constexpr int tile_keys() const { return dim <= 128 ? 64 : 8192 / dim; }
  // A warp has the registers for 256 channels of output, so two share the rows of a larger head.
  [[nodiscard]] constexpr int warps_per_row() const { return dim <= 256 ? 1 : 2; }
  [[nodiscard]] constexpr int max_rows() const { return 4 * kWarpRows / warps_per_row(); }
  // An odd number of 16-byte chunks, so that any 8 consecutive rows start in different banks.
  [[nodiscard]] constexpr int row_bytes() const { return 2 * dim + 16; }
  [[nodiscard]] constexpr int tile_bytes() const { return tile_keys() * row_bytes(); }

  // Shared memory holds a factor for each row, a scale for each stage and key, the stages, and
  // then the queries.
  [[nodiscard]] constexpr int scales_offset() const { return 4 * max_rows(); }
  [[nodiscard]] constexpr int stages_offset() const {
    return scales_offset() + 4 * kDeepStages * tile_keys();
  }
  [[nodiscard]] constexpr int queries_offset(int num_stages) const {
    return stages_offset() + num_stages * tile_bytes();
  }
};

// What one block does for one KV head. A row is a token and one query head of that KV head, and
// rows are numbered token * group_size + query head. They belong to one sequence.
//
// The keys of these rows may be cut into parts, each with a task of its own. The first part is any
// number of spans, and each later part is one span.
struct AttentionTask {
  KeyRange keys;
  int first_row;
  int num_rows;  // 0 in a task that only fills up the grid
  int part;
  int num_parts;
  // With several parts, they count their arrivals in counters[first_counter + head], and leave
  // their results from partials[first_partial] on, as [head, part, row, partial_floats].
  int first_counter;
  int first_partial;
};

// A weighted sum of values, the largest score, the sum of the weights, and padding.
constexpr int partial_floats(int head_dim) { return head_dim + 4; }

// What the kernels attend_32 to attend_512 take. They have a block for each task and KV head. The
// size of a head is a multiple of 8, and `common.out` is aligned to 16 bytes.
struct TiledAttentionArgs {
  AttentionArgs common;
  const AttentionTask* tasks;
  float* partials;
  int* counters;
  int num_stages;
};

}  // namespace graft::cuda
