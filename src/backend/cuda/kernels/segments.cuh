#pragma once

#include "backend/cuda/kernels/matmul.h"
#include "backend/cuda/kernels/tensor_cores.cuh"

// Segment and LoRA helpers that the plain and tensor-core matmuls share.

namespace graft::cuda {

constexpr int count_octets(int cols) { return (cols + kOctet - 1) / kOctet; }

// The shuffle tells the compiler that the index is warp-uniform. The compiler can then keep it out
// of per-lane registers, and knows that a branch on it does not diverge.
GRAFT_DEVICE int uniform_warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0); }

// The rows' scales of a kScaledF16 matrix in the plain layout.
GRAFT_DEVICE const float* row_scales_of(const std::byte* data, int rows, int cols) {
  return reinterpret_cast<const float*>(reinterpret_cast<const uint4*>(data) +
                                        static_cast<std::size_t>(count_octets(cols)) * rows);
}

// sums [16, 8] += a [16, 32] * b [32, 8], directly from the plain layout. Lane 4 * g + c passes
// octet c of rows g and g + 8 of a, and octet c of token g of b. This permutes K, but identically
// for both operands.
GRAFT_DEVICE void mma_octets(float (&sums)[4], const uint4& upper, const uint4& lower,
                             const uint4& b) {
  mma(sums, {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
  mma(sums, {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
}

// Returns the index of the last segment for which starts_by(begin, index) is true. The predicate
// must be true for a non-empty prefix of the segments. A whole warp must call this, and tests 32
// segments per load.
template <class StartsBy>
GRAFT_DEVICE int find_segment(const MatmulProblem& problem, const StartsBy& starts_by) {
  int count = 0;
#pragma unroll 1
  for (int first = 0; first < problem.num_segments; first += kWarpSize) {
    const int index = first + threadIdx.x % kWarpSize;
    const bool holds =
        index < problem.num_segments && starts_by(__ldg(&problem.segments[index].begin), index);
    count += __popc(__ballot_sync(kAllLanes, holds));
  }
  return count - 1;
}

// The share of A x that a block computes.
struct LowRankWork {
  MatmulSegment segment;
  int slot;
  int first_token;
  int num_tokens;
  int first_rank;
  int part;

  [[nodiscard]] GRAFT_DEVICE bool is_spare() const {
    return num_tokens <= 0 || first_rank >= segment.rank;
  }
};

GRAFT_DEVICE LowRankWork find_low_rank_work(const LowRankArgs& args, const MatmulProblem& problem) {
  const unsigned num_rank_tiles = args.out.cols / kLowRankTile;
  const unsigned tile = blockIdx.x / args.num_parts;
  const int slot = tile / num_rank_tiles;
  const int index =
      find_segment(problem, [&](int begin, int s) { return begin / kLowRankTile + s <= slot; });
  const MatmulSegment segment = problem.segments[index];
  const int first = segment.begin + (slot - segment.begin / kLowRankTile - index) * kLowRankTile;
  return {.segment = segment,
          .slot = slot,
          .first_token = first,
          .num_tokens = min(min(segment.end, problem.num_tokens) - first, kLowRankTile),
          .first_rank = static_cast<int>(tile % num_rank_tiles) * kLowRankTile,
          .part = static_cast<int>(blockIdx.x % args.num_parts)};
}

GRAFT_DEVICE float apply_gain_and_bias(float value, const float* gain, const float* bias, int row) {
  if (gain != nullptr) value *= __ldg(gain + row);
  return bias != nullptr ? value + __ldg(bias + row) : value;
}

}  // namespace graft::cuda
