#pragma once

#include <cstdint>

#include "backend/cuda/kernels/matmul.h"

// The MoE kernels. A pick is a (row, expert) pair that the router selects, and picks are numbered
// row by row. The matmuls take them sorted by expert and then by row. A row picks an expert at most
// once, so a pick's sorted position follows from one bit per row and expert, with no data movement.
//
// The sorted picks are cut into tiles. The picks of a tile share one expert and one run. A run is a
// range of consecutive segments whose expert banks have the same base weights, and so differ only
// in their adapters.

namespace graft::cuda {

// One matrix of one expert in a bank. terms.begin and terms.end are unused.
struct ExpertMatrix {
  WeightView weight;
  MatmulSegment terms;
};

inline constexpr int kMatricesPerExpert = 3;  // gate, up and down

// An ExpertSegment on the device. It begins at the previous segment's `end`.
struct RoutedSegment {
  const ExpertMatrix* bank;  // [experts, kMatricesPerExpert]
  const float* expert_scales;
  const float* selection_bias;
  int end;
  int run_end;  // the `end` of the last segment of its run
};

inline constexpr int kRowsPerChunk = 32;

// The picks of one expert by one chunk of consecutive rows.
struct alignas(8) ChunkPicks {
  std::uint32_t rows;  // bit i is set if row i of the chunk picks the expert
  int num_before;      // the expert's picks in all earlier chunks
};

struct alignas(8) ExpertStart {
  int place;  // the sorted position of the expert's first pick
  int tile;
};

// The output of route_rows, which the later kernels read.
struct Routing {
  const RoutedSegment* segments;
  int num_segments;
  int num_rows;
  int num_experts;
  int picks_per_row;
  int tile_tokens;      // the maximum number of picks in a tile
  int* experts;         // the expert of each pick
  ChunkPicks* chunks;   // [chunks, experts]
  ExpertStart* starts;  // one per expert, then one with the total picks and tiles
};

inline constexpr int kMaxRouterWarps = 32;

// Arguments of route_rows, which runs one thread block per chunk of rows. It needs num_experts +
// num_warps * router_words_per_warp() words of dynamic shared memory.
struct RouteArgs {
  Routing routing;
  const float* logits;
  float* weights;  // receives each pick's routing weight
  float* ones;     // if not null, receives a 1 for each pick
  int* counter;
  int num_groups;  // 1 if no group of experts is excluded
  int num_open_groups;
  float scale;
  bool is_sigmoid;  // or else a softmax
  bool is_of_picked;
};

constexpr int router_words_per_warp(const RouteArgs& args) {
  return args.routing.num_experts + 2 * args.num_groups + args.routing.picks_per_row;
}

// Arguments of feed_experts, which runs one thread block per pick. It prepares the matmuls of one
// stage (gate and up, or down): it writes their inputs in sorted order, and their problem table.
struct FeedArgs {
  Routing routing;
  int first_matrix;  // 0 for gate and up, 2 for down
  int num_matrices;  // 1 or 2

  const float* x;  // one row per row of the op, or per sorted pick if floats == x
  int cols;
  const float* input_weights;  // a factor per pick, or null; requires `floats`
  float* floats;               // receives the sorted inputs, unless it is null or equals x
  // Receives the inputs as HalfRows, for fragment-layout weights. The two pointers may be equal.
  std::uint16_t* halves[2];
  float* half_scales;
  int half_cols;

  float* out[2];
  int* places;              // receives each pick's sorted position
  MatmulProblem* problems;  // [max_tiles, num_matrices]
  MatmulSegment* terms;     // [num_matrices, picks], which the problems point into
  int max_tiles;            // at most the number of picks
};

}  // namespace graft::cuda
