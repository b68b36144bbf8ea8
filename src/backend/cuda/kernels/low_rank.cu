// A x on tensor cores, for all adapters of a table. A block takes 32 tokens, 32 rows of A and 1,024
// columns, and each of its warps 128 of those. The warps' sums are added in order, and so are the
// blocks'. The last block of a slot rounds the result to FP16 for the matmul's epilogue.

#include "backend/cuda/kernels/segments.cuh"

namespace graft::cuda {
namespace {

constexpr int kWarps = kLowRankThreads / kWarpSize;
constexpr int kRounds = kLowRankPartCols / kWarps / (4 * kOctet);  // of mma_octets, for each warp
constexpr int kRankTiles = kLowRankTile / 16;

// The padding spreads an mma's sums over all banks.
using WarpSums = float[kLowRankTile][kLowRankTile + 4];

// Rounds an octet of x as round_rows() does, for a weight whose HalfRows are in another order.
GRAFT_DEVICE uint4 round_octet(const float* x, int count, float inverse_scale) {
  float values[kOctet];
#pragma unroll
  for (int i = 0; i < kOctet; ++i) values[i] = i < count ? __ldg(x + i) * inverse_scale : 0.0F;
  return {to_half2(values[0], values[1]), to_half2(values[2], values[3]),
          to_half2(values[4], values[5]), to_half2(values[6], values[7])};
}

// Loads a lane's octets of one token, which are 4 apart.
GRAFT_DEVICE void load_x(const MatmulProblem& problem, std::size_t token, int first_octet,
                         uint4 (&out)[kRounds]) {
  const int cols = problem.weight.cols;
  if (problem.weight.order == nullptr) {
    const auto* octets = reinterpret_cast<const uint4*>(problem.half_x + token * problem.half_cols);
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      const int octet = first_octet + 4 * i;
      if (octet * kOctet < cols) out[i] = __ldg(octets + octet);
    }
    return;
  }
  const float inverse_scale = 1 / __ldg(problem.half_scales + token);
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const int col = (first_octet + 4 * i) * kOctet;
    out[i] = round_octet(problem.x + token * cols + col, cols - col, inverse_scale);
  }
}

// All of the warp's share of A is asked for at once, since in decoding that wait is all the cost.
GRAFT_DEVICE void multiply(const MatmulProblem& problem, const LowRankWork& work, int first_col,
                           WarpSums& out) {
  const int g = threadIdx.x % kWarpSize / 4;
  const int c = threadIdx.x % 4;
  const int rank = work.segment.rank;
  const int first_octet = first_col / kOctet + c;
  uint4 a[kRounds][2 * kRankTiles] = {};
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const int octet = first_octet + 4 * i;
    const uint4* rows = reinterpret_cast<const uint4*>(work.segment.lora_a) +
                        static_cast<std::size_t>(octet) * rank;
#pragma unroll
    for (int j = 0; j < 2 * kRankTiles; ++j) {
      const int row = work.first_rank + 8 * j + g;
      if (row < rank && octet * kOctet < problem.weight.cols) a[i][j] = __ldg(rows + row);
    }
  }
#pragma unroll 1
  for (int first = 0; first < work.num_tokens; first += 8) {
    uint4 x[kRounds] = {};
    if (first + g < work.num_tokens) load_x(problem, work.first_token + first + g, first_octet, x);
#pragma unroll
    for (int r = 0; r < kRankTiles; ++r) {
      float sums[4] = {};
      if (work.first_rank + 16 * r < rank) {
#pragma unroll
        for (int i = 0; i < kRounds; ++i) mma_octets(sums, a[i][2 * r], a[i][2 * r + 1], x[i]);
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) out[first + 2 * c + j % 2][16 * r + g + j / 2 * 8] = sums[j];
    }
  }
}

// A warp adds one token's parts, and rounds the sums with a scale like that of HalfRows.
GRAFT_DEVICE void round_token(const LowRankArgs& args, std::size_t scratch_row, int rank) {
  constexpr int kPartsAtOnce = 8;
  const int lane = threadIdx.x % kWarpSize;
  const int cols = args.out.cols;
  float* parts = args.partial_sums + scratch_row * args.num_parts * cols + lane;
  float first_sum = 0;        // stays in a register, which is all that the usual ranks need
  std::uint32_t largest = 0;  // the bits of magnitudes, among which a NaN is the largest
#pragma unroll 1
  for (int col = 0; col < rank; col += kWarpSize) {
    float sum = 0;
#pragma unroll 1
    for (int first = 0; first < args.num_parts; first += kPartsAtOnce) {
      float values[kPartsAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kPartsAtOnce; ++i) {
        if (first + i < args.num_parts) values[i] = __ldcg(parts + (first + i) * cols + col);
      }
#pragma unroll
      for (const float value : values) sum += value;
    }
    largest = max(largest, __float_as_uint(sum) & 0x7FFFFFFF);
    if (col == 0) {
      first_sum = sum;
    } else {
      parts[col] = sum;
    }
  }
  largest = warp_reduce(largest, [](std::uint32_t a, std::uint32_t b) { return max(a, b); });
  const int exponent = max(static_cast<int>(largest >> 23) - 13, 1);  // biased, of the scale
  const float inverse_scale = __int_as_float((254 - exponent) << 23);
  if (lane == 0) {
    args.out.scales[scratch_row] =
        largest < __float_as_uint(infinity()) ? __int_as_float(exponent << 23) : not_a_number();
  }
#pragma unroll 1
  for (int col = 0; col < rank; col += kWarpSize) {
    const float sum = col == 0 ? first_sum : __ldcg(parts + col);
    args.out.halves[scratch_row * cols + col + lane] = to_half(sum * inverse_scale);
  }
}

}  // namespace

GRAFT_KERNEL(kLowRankThreads, 2) low_rank(const LowRankArgs args) {
  __shared__ WarpSums sums[kWarps];
  const MatmulProblem problem = args.problems[blockIdx.y];
  if (problem.num_tokens == 0 || !problem.weight.is_fragments) return;
  const LowRankWork work = find_low_rank_work(args, problem);
  if (work.is_spare()) return;
  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const int rank = work.segment.rank;
  const int cols = problem.weight.cols;
  const int row = work.first_rank + lane;
  // Lane i holds the scales of the block's row i and token i.
  const float row_scale =
      row < rank ? __ldg(row_scales_of(work.segment.lora_a, rank, cols) + row) : 0;
  const float token_scale =
      __ldg(problem.half_scales + work.first_token + min(lane, work.num_tokens - 1));

  constexpr int kWarpCols = kLowRankPartCols / kWarps;
  const int first_col = work.part * kLowRankPartCols;
  const int num_warps = min((cols - first_col + kWarpCols - 1) / kWarpCols, kWarps);
  if (warp < num_warps) multiply(problem, work, first_col + warp * kWarpCols, sums[warp]);
  __syncthreads();

  const std::size_t first_row = problem.first_scratch_row + work.first_token;
#pragma unroll 1
  for (int token = warp; token < work.num_tokens; token += kWarps) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kWarps; ++i) {
      if (i < num_warps) sum += sums[i][token][lane];
    }
    const float scale = row_scale * __shfl_sync(kAllLanes, token_scale, token);
    args.partial_sums[((first_row + token) * args.num_parts + work.part) * args.out.cols + row] =
        sum * scale;
  }
  // A block that is alone reads back only what the same thread has written.
  const int num_blocks = args.num_parts * ((rank + kLowRankTile - 1) / kLowRankTile);
  int* counter = args.counters + blockIdx.y * args.num_slots + work.slot;
  if (num_blocks > 1 && !arrives_last(counter, num_blocks)) return;
#pragma unroll 1
  for (int token = warp; token < work.num_tokens; token += kWarps) {
    round_token(args, first_row + token, rank);
  }
}

}  // namespace graft::cuda
