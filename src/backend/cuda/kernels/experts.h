#pragma once

#include <cstdint>

#include "backend/cuda/kernels/matmul.h"

// The kernels of the experts op. A pick is one row's choice of one expert, and picks are numbered
// row by row. Their sorted order is by expert, and then by row. A row picks an expert at most once,
// so a pick's place follows from a bit for each row and expert, and nothing has to be moved.
//
// The matmul takes the sorted picks in tiles. A tile has one expert and lies in one run: some
// consecutive segments whose banks have the same weights, and so differ only in adapters' terms.

namespace graft::cuda {

// One matrix of one expert, as a bank keeps it. The rows of `terms` are not used.
struct ExpertMatrix {
  WeightView weight;
  MatmulSegment terms;
};

inline constexpr int kMatricesPerExpert = 3;  // gate, up and down

// An ExpertSegment, which begins where the one before it ends.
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
  std::uint32_t rows;  // a bit for each, the first row's lowest
  int num_before;      // by the earlier chunks
};

struct alignas(8) ExpertStart {
  int place;  // of its first pick in the sorted order
  int tile;
};

// What route_rows leaves for the later kernels.
struct Routing {
  const RoutedSegment* segments;
  int num_segments;
  int num_rows;
  int num_experts;
  int picks_per_row;
  int tile_tokens;      // the most picks of one tile
  int* experts;         // of each pick
  ChunkPicks* chunks;   // [chunks, experts]
  ExpertStart* starts;  // for each expert, and then the totals
};

inline constexpr int kMaxRouterWarps = 32;

// The kernel route_rows, whose blocks take a chunk each. Its dynamic shared memory is a word for
// each expert, and router_words_per_warp() more for each warp.
struct RouteArgs {
  Routing routing;
  const float* logits;
  float* weights;  // of each pick
  float* ones;     // unless it is null, gets a 1 for each pick
  int* counter;
  int num_groups;  // 1 if all are open
  int num_open_groups;
  float scale;
  bool is_sigmoid;  // or else a softmax
  bool is_of_picked;
};

constexpr int router_words_per_warp(const RouteArgs& args) {
  return args.routing.num_experts + 2 * args.num_groups + args.routing.picks_per_row;
}

// The kernel feed_experts, with a block for each pick. It prepares the matmuls of one stage, which
// is either gate and up or down: their inputs in sorted order, and their table of problems.
struct FeedArgs {
  Routing routing;
  int first_matrix;  // of an expert's
  int num_matrices;  // 1 or 2

  const float* x;  // a row for each row of the op, or, if `floats` is x, for each sorted pick
  int cols;
  const float* input_weights;  // of each pick; it may be null, and otherwise needs `floats`
  float* floats;               // gets the inputs, unless it is null or x
  // The inputs as HalfRows, for weights in fragments. Both matrices may share one set of values.
  std::uint16_t* halves[2];
  float* half_scales;
  int half_cols;

  float* out[2];
  int* places;              // gets each pick's place
  MatmulProblem* problems;  // [max_tiles, num_matrices]
  MatmulSegment* terms;     // [num_matrices, picks], which the problems point into
  int max_tiles;            // at most the number of picks
};

}  // namespace graft::cuda
