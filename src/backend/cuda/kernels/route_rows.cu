// The MoE router, with one warp per row. The last thread block to finish then computes prefix sums
// of the experts' pick counts, which completes a stable counting sort of the picks by expert.

#include "backend/cuda/kernels/routing.cuh"

namespace graft::cuda {
namespace {

extern __shared__ unsigned router_words[];

GRAFT_DEVICE int lane_index() { return threadIdx.x % kWarpSize; }

// Calls visit(i) for this lane's share of the numbers below `count`.
template <class Visit>
GRAFT_DEVICE void for_lane(int count, const Visit& visit) {
#pragma unroll 2
  for (int i = lane_index(); i < count; i += kWarpSize) visit(i);
}

GRAFT_DEVICE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

// key_of() maps floats to unsigned integers in the same order, with -0 equal to +0. Every key is
// greater than kRuledOut.
constexpr unsigned kRuledOut = 0;
GRAFT_DEVICE unsigned key_of(float value) {
  const unsigned bits = value == 0 ? 0 : __float_as_uint(value);
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000U;
}

// Routes one row with one warp. Lane i accesses only keys_[e] with e % 32 == i. The per-group
// arrays are shared by all lanes.
class RowRouter {
 public:
  GRAFT_DEVICE RowRouter(const RouteArgs& args, int row, unsigned* words)
      : args_(args),
        row_(row),
        segment_(segment_of_row(args.routing, row)),
        logits_(args.logits + static_cast<std::size_t>(row) * args.routing.num_experts),
        keys_(words),
        group_keys_(keys_ + args.routing.num_experts),
        is_open_(group_keys_ + args.num_groups),
        picks_(is_open_ + args.num_groups) {}

  // Sets the row's bit in `rows_by_expert` for each expert that it picks.
  GRAFT_DEVICE void route(unsigned* rows_by_expert) {
    const bool has_nan = rank_experts();
    if (has_nan) {
      for_lane(args_.routing.picks_per_row, [&](int j) { picks_[j] = j; });
    } else {
      if (args_.num_groups > 1) close_groups();
      pick_best();
    }
    __syncwarp();
    weigh_picks(has_nan, rows_by_expert);
    __syncwarp();
  }

 private:
  [[nodiscard]] GRAFT_DEVICE float selection_score(int expert) const {
    const float* bias = segment_.selection_bias;
    return sigmoid(logits_[expert]) + (bias == nullptr ? 0 : bias[expert]);
  }

  // Fills the keys, and returns whether a logit is NaN.
  GRAFT_DEVICE bool rank_experts() {
    bool has_nan = false;
    for_lane(args_.routing.num_experts, [&](int expert) {
      const float logit = logits_[expert];
      has_nan |= logit != logit;
      keys_[expert] = key_of(segment_.selection_bias == nullptr ? logit : selection_score(expert));
    });
    return __any_sync(kAllLanes, has_nan);
  }

  GRAFT_DEVICE void close_groups() {
    const int size = args_.routing.num_experts / args_.num_groups;
    // Each lane finds the top two among its experts of the group, and the warp merges those pairs.
#pragma unroll 1
    for (int group = 0; group < args_.num_groups; ++group) {
      float best = -infinity();
      float second = -infinity();
      for_lane(size, [&](int i) {
        const float merit = selection_score(group * size + i);
        second = fmaxf(second, fminf(best, merit));
        best = fmaxf(best, merit);
      });
#pragma unroll
      for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
        const float other = __shfl_xor_sync(kAllLanes, best, distance);
        second = fmaxf(second, __shfl_xor_sync(kAllLanes, second, distance));
        second = fmaxf(second, fminf(best, other));
        best = fmaxf(best, other);
      }
      if (lane_index() == 0) group_keys_[group] = key_of(size > 1 ? best + second : best);
    }
    __syncwarp();
    for_lane(args_.num_groups, [&](int group) {
      const unsigned own = group_keys_[group];
      int num_better = 0;
#pragma unroll 1
      for (int other = 0; other < args_.num_groups; ++other) {
        num_better += group_keys_[other] > own || (group_keys_[other] == own && other < group);
      }
      is_open_[group] = num_better < args_.num_open_groups;
    });
    __syncwarp();
    for_lane(args_.routing.num_experts, [&](int expert) {
      if (is_open_[expert / size] == 0) keys_[expert] = kRuledOut;
    });
  }

  GRAFT_DEVICE void pick_best() {
#pragma unroll 1
    for (int j = 0; j < args_.routing.picks_per_row; ++j) {
      unsigned best_key = kRuledOut;
      unsigned best = 0;
      for_lane(args_.routing.num_experts, [&](int expert) {
        if (keys_[expert] <= best_key) return;
        best_key = keys_[expert];
        best = expert;
      });
      const bool has_largest = best_key == __reduce_max_sync(kAllLanes, best_key);
      best = __reduce_min_sync(kAllLanes, has_largest ? best : ~0U);
      if (lane_index() != best % kWarpSize) continue;
      keys_[best] = kRuledOut;
      picks_[j] = best;
    }
  }

  GRAFT_DEVICE void weigh_picks(bool has_nan, unsigned* rows_by_expert) const {
    const Routing& routing = args_.routing;
    // The number of experts whose scores are normalized to sum to 1.
    const int num_rivals = args_.is_of_picked ? routing.picks_per_row
                           : args_.is_sigmoid ? 0
                                              : routing.num_experts;
    const auto rival = [&](int i) { return logits_[args_.is_of_picked ? picks_[i] : i]; };
    float largest = -infinity();
    for_lane(num_rivals, [&](int i) { largest = fmaxf(largest, rival(i)); });
    largest = warp_reduce(largest, [](float a, float b) { return fmaxf(a, b); });
    const auto mass = [&](float logit) {
      return args_.is_sigmoid ? sigmoid(logit) : expf(logit - largest);
    };
    float total = 0;
    for_lane(num_rivals, [&](int i) { total += mass(rival(i)); });
    // 1e-20 avoids 0 / 0 when all sigmoids underflow. A softmax's total is at least 1.
    total = num_rivals == 0 ? 1 : warp_sum(total) + 1e-20F;

    for_lane(routing.picks_per_row, [&](int j) {
      const int expert = picks_[j];
      const int pick = row_ * routing.picks_per_row + j;
      float weight = mass(logits_[expert]) / total * args_.scale;
      if (segment_.expert_scales != nullptr) weight *= segment_.expert_scales[expert];
      routing.experts[pick] = expert;
      args_.weights[pick] = has_nan ? not_a_number() : weight;
      if (args_.ones != nullptr) args_.ones[pick] = 1;
      atomicOr(&rows_by_expert[expert], 1U << row_ % kRowsPerChunk);
    });
  }

  const RouteArgs& args_;
  int row_;
  RoutedSegment segment_;
  const float* logits_;
  unsigned* keys_;
  unsigned* group_keys_;
  unsigned* is_open_;
  unsigned* picks_;
};

// Fills in `num_before` for each of the expert's chunks. Returns its counts of picks and tiles.
GRAFT_DEVICE ExpertStart count_expert(const Routing& routing, int expert) {
  constexpr int kLoadsAtOnce = 8;
  const int num_chunks = gridDim.x;
  int count = 0;
#pragma unroll 1
  for (int first = 0; first < num_chunks; first += kLoadsAtOnce) {
    unsigned rows[kLoadsAtOnce];
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce; ++i) {
      rows[i] = first + i < num_chunks ? load_chunk(routing, first + i, expert).rows : 0;
    }
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce; ++i) {
      if (first + i >= num_chunks) break;
      routing.chunks[(first + i) * routing.num_experts + expert].num_before = count;
      count += __popc(rows[i]);
    }
  }
  const RunPicks last = find_run_picks(routing, expert, routing.num_rows - 1);
  return {count, last.first_tile + count_tiles(routing, last)};
}

GRAFT_DEVICE ExpertStart operator+(ExpertStart a, ExpertStart b) {
  return {a.place + b.place, a.tile + b.tile};
}

// A prefix sum over the experts, with a thread for each.
GRAFT_DEVICE void find_starts(const Routing& routing) {
  __shared__ ExpertStart warp_sums[kMaxRouterWarps];
  const int warp = threadIdx.x / kWarpSize;
  ExpertStart total{0, 0};
  if (threadIdx.x == 0) routing.starts[0] = total;
#pragma unroll 1
  for (int first = 0; first < routing.num_experts; first += blockDim.x) {
    const int expert = first + threadIdx.x;
    const bool exists = expert < routing.num_experts;
    ExpertStart sum = exists ? count_expert(routing, expert) : ExpertStart{0, 0};
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const ExpertStart lower{__shfl_up_sync(kAllLanes, sum.place, distance),
                              __shfl_up_sync(kAllLanes, sum.tile, distance)};
      if (lane_index() >= distance) sum = sum + lower;
    }
    if (lane_index() == kWarpSize - 1) warp_sums[warp] = sum;
    __syncthreads();
#pragma unroll 4
    for (int other = 0; other < blockDim.x / kWarpSize; ++other) {
      if (other == warp) sum = sum + total;
      total = total + warp_sums[other];
    }
    if (exists) routing.starts[expert + 1] = sum;
    __syncthreads();
  }
}

}  // namespace

GRAFT_KERNEL(kMaxRouterWarps* kWarpSize, 1) route_rows(const RouteArgs args) {
  const Routing& routing = args.routing;
  const int warp = threadIdx.x / kWarpSize;
  unsigned* rows_by_expert = router_words;
  for (int e = threadIdx.x; e < routing.num_experts; e += blockDim.x) rows_by_expert[e] = 0;
  __syncthreads();

  unsigned* own_words = router_words + routing.num_experts + warp * router_words_per_warp(args);
  const int first_row = blockIdx.x * kRowsPerChunk;
  const int end_row = min(first_row + kRowsPerChunk, routing.num_rows);
#pragma unroll 1
  for (int row = first_row + warp; row < end_row; row += blockDim.x / kWarpSize) {
    RowRouter(args, row, own_words).route(rows_by_expert);
  }
  __syncthreads();

  ChunkPicks* chunk = routing.chunks + blockIdx.x * routing.num_experts;
  for (int e = threadIdx.x; e < routing.num_experts; e += blockDim.x) {
    chunk[e] = {rows_by_expert[e], 0};
  }
  // With one block, each thread reads back only what it has written itself.
  if (gridDim.x == 1 || arrives_last(args.counter, gridDim.x)) find_starts(routing);
}

}  // namespace graft::cuda
