// Each thread block copies one pick's input row to its sorted position. The block of a tile's first
// pick also writes that tile's matmul problems.

#include "backend/cuda/kernels/block_row.cuh"
#include "backend/cuda/kernels/routing.cuh"

namespace graft::cuda {
namespace {

// Picks [begin, end) of one expert, numbered within that expert's picks.
struct Tile {
  int expert;
  int begin;
  int end;
  int index;  // among all tiles
  int place;  // the sorted position of the tile's first pick
};

GRAFT_DEVICE const ExpertMatrix& matrix_in(const RoutedSegment& segment, const FeedArgs& args,
                                           int expert, int index) {
  return segment.bank[expert * kMatricesPerExpert + args.first_matrix + index];
}

// pair[index]. A variable index into a kernel argument would copy the array to local memory.
template <class T>
GRAFT_DEVICE T* either(T* const (&pair)[2], int index) {
  return index == 0 ? pair[0] : pair[1];
}

// Writes a MatmulSegment to `out` for each segment with picks in the tile, and returns their
// number. A whole warp must call this.
GRAFT_DEVICE int write_terms(const FeedArgs& args, const Tile& tile, int matrix,
                             MatmulSegment* out) {
  const Routing& routing = args.routing;
  const auto tokens_before = [&](int row) {
    return min(max(count_picks(routing, tile.expert, row), tile.begin), tile.end) - tile.begin;
  };
  int count = 0;
#pragma unroll 1
  for (int first = 0; first < routing.num_segments; first += kWarpSize) {
    const int index = first + threadIdx.x;
    int begin = 0;
    int end = 0;
    if (index < routing.num_segments) {
      begin = tokens_before(index == 0 ? 0 : routing.segments[index - 1].end);
      end = tokens_before(routing.segments[index].end);
    }
    const unsigned present = __ballot_sync(kAllLanes, begin < end);
    if (begin < end) {
      MatmulSegment terms = matrix_in(routing.segments[index], args, tile.expert, matrix).terms;
      terms.begin = begin;
      terms.end = end;
      out[count + __popc(present & ((1U << threadIdx.x) - 1))] = terms;
    }
    count += __popc(present);
  }
  return count;
}

// Only the thread block's first warp calls this.
GRAFT_DEVICE void write_problems(const FeedArgs& args, const RoutedSegment& segment,
                                 const Tile& tile) {
#pragma unroll 1
  for (int matrix = 0; matrix < args.num_matrices; ++matrix) {
    // A tile has no more segments than picks, so the sorted positions of its picks can index both
    // `terms` and the LoRA scratch rows without overlapping another tile's.
    const int slot = matrix * gridDim.x + tile.place;
    const int num_segments = write_terms(args, tile, matrix, args.terms + slot);
    if (threadIdx.x != 0) continue;
    const WeightView weight = matrix_in(segment, args, tile.expert, matrix).weight;
    args.problems[tile.index * args.num_matrices + matrix] = {
        .weight = weight,
        .x = row_of(args.floats, tile.place, args.cols),
        .half_x = row_of(either(args.halves, matrix), tile.place, args.half_cols),
        .half_scales = args.half_scales + tile.place,
        .out = row_of(either(args.out, matrix), tile.place, weight.rows),
        .segments = args.terms + slot,
        .num_segments = num_segments,
        .num_tokens = tile.end - tile.begin,
        .half_cols = args.half_cols,
        .first_scratch_row = slot,
        .half_input = matrix,
        .half_row = tile.place};
  }
}

GRAFT_DEVICE void write_inputs(const FeedArgs& args, const RoutedSegment& segment, int row,
                               int expert, int place) {
  const bool is_sorted = args.floats == args.x;
  if (is_sorted && args.half_cols == 0) return;
  BlockRow values(row_of(args.x, is_sorted ? place : row, args.cols), args.cols);
  if (!is_sorted && args.floats != nullptr) {
    const float weight = args.input_weights == nullptr ? 1 : args.input_weights[blockIdx.x];
    values.rewrite(row_of(args.floats, place, args.cols),
                   [=](Strip& strip) { strip.update([=](float x) { return x * weight; }); });
  }
  const std::uint16_t* rounded = nullptr;
#pragma unroll 1
  for (int matrix = 0; matrix < args.num_matrices; ++matrix) {
    const WeightView& weight = matrix_in(segment, args, expert, matrix).weight;
    std::uint16_t* out = row_of(either(args.halves, matrix), place, args.half_cols);
    if (!weight.is_fragments || out == rounded) continue;
    round_row(values, {out, args.half_scales + place, weight.order,
                       weight.order == nullptr ? args.half_cols : weight.packed_cols});
    rounded = out;
  }
}

}  // namespace

GRAFT_KERNEL(kMaxRowThreads, 1) feed_experts(const FeedArgs args) {
  const Routing& routing = args.routing;
  const int pick = blockIdx.x;
  const int row = pick / routing.picks_per_row;
  const int expert = routing.experts[pick];
  const RoutedSegment& segment = segment_of_row(routing, row);
  const ExpertStart start = routing.starts[expert];
  const int num_before = count_picks(routing, expert, row);
  const int place = start.place + num_before;
  write_inputs(args, segment, row, expert, place);
  if (threadIdx.x >= kWarpSize) return;

  if (threadIdx.x == 0) args.places[pick] = place;
  const bool marks_spare_tile =
      pick < args.max_tiles && pick >= routing.starts[routing.num_experts].tile;
  if (marks_spare_tile && threadIdx.x < args.num_matrices) {
    args.problems[pick * args.num_matrices + threadIdx.x] = {};
  }
  const RunPicks run = find_run_picks(routing, expert, row);
  if ((num_before - run.begin) % routing.tile_tokens != 0) return;
  write_problems(
      args, segment,
      {.expert = expert,
       .begin = num_before,
       .end = min(num_before + routing.tile_tokens, run.end),
       .index = start.tile + run.first_tile + (num_before - run.begin) / routing.tile_tokens,
       .place = place});
}

}  // namespace graft::cuda
