#pragma once

#include "backend/cuda/kernels/device.cuh"
#include "backend/cuda/kernels/experts.h"

// Lookups in a Routing.

namespace graft::cuda {

GRAFT_DEVICE const RoutedSegment& segment_of_row(const Routing& routing, int row) {
  int low = 0;
  for (int high = routing.num_segments - 1; low < high;) {
    const int middle = (low + high) / 2;
    if (row < routing.segments[middle].end) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return routing.segments[low];
}

// Bypasses L1, so that a thread block of route_rows sees what the other blocks have written.
GRAFT_DEVICE ChunkPicks load_chunk(const Routing& routing, int chunk, int expert) {
  const uint2 words =
      __ldcg(reinterpret_cast<const uint2*>(routing.chunks + chunk * routing.num_experts + expert));
  return {words.x, static_cast<int>(words.y)};
}

// How many of the rows before `end` pick the expert.
GRAFT_DEVICE int count_picks(const Routing& routing, int expert, int end) {
  if (end == 0) return 0;
  const unsigned last = end - 1;
  const ChunkPicks chunk = load_chunk(routing, last / kRowsPerChunk, expert);
  return chunk.num_before + __popc(chunk.rows << (kRowsPerChunk - 1 - last % kRowsPerChunk));
}

// The picks of one expert by the rows of one run: [begin, end) within all of that expert's picks.
struct RunPicks {
  int begin = 0;
  int end = 0;
  int first_tile = 0;  // numbered within the expert's tiles
};

GRAFT_DEVICE int count_tiles(const Routing& routing, const RunPicks& run) {
  return (run.end - run.begin + routing.tile_tokens - 1) / routing.tile_tokens;
}

// The expert's picks in the run that contains `row`.
GRAFT_DEVICE RunPicks find_run_picks(const Routing& routing, int expert, int row) {
  RunPicks run;
#pragma unroll 1
  for (int run_end = 0; run_end <= row;) {
    run_end = segment_of_row(routing, run_end).run_end;
    run = {run.end, count_picks(routing, expert, run_end),
           run.first_tile + count_tiles(routing, run)};
  }
  return run;
}

}  // namespace graft::cuda
