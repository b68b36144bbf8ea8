// The LoRA shrink, A x, on tensor cores, for all adapters of a problem table. A thread block takes
// 32 tokens, 32 rows of A and 1,024 columns, 128 per warp. Partial sums are added in a fixed order,
// across warps and then across blocks. The last block to finish a token tile (a slot) rounds the
// result to FP16 for the matmul's epilogue.

#include "backend/cuda/kernels/overlap.cuh"
#include "backend/cuda/kernels/segments.cuh"

namespace graft::cuda {
namespace {

constexpr int kWarps = kLowRankThreads / kWarpSize;
constexpr int kWarpCols = kLowRankPartCols / kWarps;
constexpr int kRoundCols = 4 * kOctet;  // the columns of one mma_octets call
constexpr int kRounds = kWarpCols / kRoundCols;

// The padding spreads an mma's sums over all banks.
using WarpSums = float[kLowRankTile][kLowRankTile + 4];

GRAFT_DEVICE uint4 round_octet(const float4& low, const float4& high, float factor) {
  return {to_half2(low.x * factor, low.y * factor), to_half2(low.z * factor, low.w * factor),
          to_half2(high.x * factor, high.y * factor), to_half2(high.z * factor, high.w * factor)};
}

// Rounds x as round_rows() does. Needed when the weight has a column order, because its HalfRows
// are then permuted and A's columns are not. `count` is the number of values left in the row.
GRAFT_DEVICE void round_x(const float* x, int count, float factor, uint4 (&out)[kRounds]) {
  if (count % kOctet == 0 && reinterpret_cast<std::uintptr_t>(x) % 16 == 0) {
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      const auto* quads = reinterpret_cast<const float4*>(x + i * kRoundCols);
      if (i * kRoundCols < count) out[i] = round_octet(quads[0], quads[1], factor);
    }
    return;
  }
  // Unrolling this loop would take too many registers, so each result is shifted in from the end of
  // `out` instead of being stored at a variable index.
#pragma unroll 1
  for (int round = 0; round < kRounds; ++round, x += kRoundCols, count -= kRoundCols) {
#pragma unroll
    for (int i = 1; i < kRounds; ++i) out[i - 1] = out[i];
    const auto at = [&](int i) { return i < count ? x[i] : 0.0F; };
    out[kRounds - 1] =
        round_octet({at(0), at(1), at(2), at(3)}, {at(4), at(5), at(6), at(7)}, factor);
  }
}

// Loads a lane's octet of one token for each round. Past the row's end, `out` stays zeros.
GRAFT_DEVICE void load_x(const MatmulProblem& problem, std::size_t token, int first_col,
                         uint4 (&out)[kRounds]) {
  const int count = problem.weight.cols - first_col;
  if (problem.weight.order != nullptr) {
    round_x(problem.x + token * problem.weight.cols + first_col, count,
            1 / problem.half_scales[token], out);
    return;
  }
  const std::uint16_t* x = problem.half_x + token * problem.half_cols + first_col;
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    if (i * kRoundCols < count) out[i] = *reinterpret_cast<const uint4*>(x + i * kRoundCols);
  }
}

GRAFT_DEVICE const uint4* octet_of_a(const MatmulSegment& segment, int row, int octet) {
  return reinterpret_cast<const uint4*>(segment.lora_a) +
         static_cast<std::size_t>(octet) * segment.rank + row;
}

// Multiplies 16 of the block's rows of A, over this warp's columns. All loads of A are issued
// before any is used, because their latency dominates in decode.
GRAFT_DEVICE void multiply_row_tile(const MatmulProblem& problem, const LowRankWork& work,
                                    int first_row, int first_col, WarpSums& out) {
  const int g = threadIdx.x % kWarpSize / 4;
  const int c = threadIdx.x % 4;
  const int first_octet = first_col / kOctet + c;
  uint4 a[kRounds][2] = {};
#pragma unroll
  for (int i = 0; i < 2 * kRounds; ++i) {
    const int octet = first_octet + i / 2 * 4;
    const int row = work.first_rank + first_row + i % 2 * 8 + g;
    if (row < work.segment.rank && octet * kOctet < problem.weight.cols) {
      a[i / 2][i % 2] = __ldg(octet_of_a(work.segment, row, octet));
    }
  }
  wait_for_earlier_kernels();
#pragma unroll 1
  for (int first = 0; first < work.num_tokens; first += 8) {
    uint4 x[kRounds] = {};
    if (first + g < work.num_tokens)
      load_x(problem, work.first_token + first + g, first_octet * kOctet, x);
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < kRounds; ++i) mma_octets(sums, a[i][0], a[i][1], x[i]);
#pragma unroll
    for (int j = 0; j < 4; ++j) out[first + 2 * c + j % 2][first_row + g + j / 2 * 8] = sums[j];
  }
}

// Entries of `out` beyond the LoRA rank may stay unwritten.
GRAFT_DEVICE void multiply(const MatmulProblem& problem, const LowRankWork& work, int first_col,
                           WarpSums& out) {
  // There are not enough registers for both 16-row tiles of A, so the second is prefetched to L2.
  const int octet = first_col / kOctet + threadIdx.x % kWarpSize / 2;
  const int row = work.first_rank + 16 + threadIdx.x % 2 * 8;
  if (row < work.segment.rank && octet * kOctet < problem.weight.cols) {
    prefetch_to_l2(octet_of_a(work.segment, row, octet));
  }
  const int num_rows = min(work.segment.rank - work.first_rank, kLowRankTile);
#pragma unroll 1
  for (int first = 0; first < num_rows; first += 16) {
    multiply_row_tile(problem, work, first, first_col, out);
  }
}

// One warp adds a token's split-K parts and rounds the sums to FP16, scaled as in HalfRows.
GRAFT_DEVICE void round_token(const LowRankArgs& args, std::size_t scratch_row, int rank) {
  constexpr int kPartsAtOnce = 8;
  const int lane = threadIdx.x % kWarpSize;
  const int cols = args.out.cols;
  float* parts = args.partial_sums + scratch_row * args.num_parts * cols + lane;
  float first_sum = 0;        // kept in a register, which suffices for LoRA ranks up to 32
  std::uint32_t largest = 0;  // as float bits, so that a NaN compares largest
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
  allow_next_kernel();
  // Every block may turn out to be spare, so the first waits in any case.
  if (blockIdx.x + blockIdx.y == 0 && threadIdx.x >= kLowRankThreads - kWarpSize) {
    wait_for_earlier_kernels();
  }
  const MatmulProblem problem = args.problems[blockIdx.y];
  if (problem.num_tokens == 0 || !problem.weight.is_fragments) return;
  const LowRankWork work = find_low_rank_work(args, problem);
  if (work.is_spare()) return;
  const int warp = uniform_warp_index();
  const int lane = threadIdx.x % kWarpSize;
  const int rank = work.segment.rank;
  const int cols = problem.weight.cols;
  const int row = work.first_rank + lane;
  // Lane i holds the scales of the block's row i and token i.
  const float row_scale =
      row < rank ? __ldg(row_scales_of(work.segment.lora_a, rank, cols) + row) : 0;

  const int first_col = work.part * kLowRankPartCols;
  const int num_warps = min((cols - first_col + kWarpCols - 1) / kWarpCols, kWarps);
  if (warp < num_warps) multiply(problem, work, first_col + warp * kWarpCols, sums[warp]);
  wait_for_earlier_kernels();
  const float token_scale = problem.half_scales[work.first_token + min(lane, work.num_tokens - 1)];
  __syncthreads();

  const std::size_t first_row = problem.first_scratch_row + work.first_token;
#pragma unroll 1
  for (int token = warp; token < work.num_tokens; token += kWarps) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kWarps; ++i) {
      if (i < num_warps && row < rank) sum += sums[i][token][lane];
    }
    const float scale = row_scale * __shfl_sync(kAllLanes, token_scale, token);
    args.partial_sums[((first_row + token) * args.num_parts + work.part) * args.out.cols + row] =
        sum * scale;
  }
  // A single block needs no synchronization: each thread reads back only its own writes.
  const int num_blocks = args.num_parts * ((rank + kLowRankTile - 1) / kLowRankTile);
  int* counter = args.counters + blockIdx.y * args.num_slots + work.slot;
  if (num_blocks > 1 && !arrives_last(counter, num_blocks)) return;
#pragma unroll 1
  for (int token = warp; token < work.num_tokens; token += kWarps) {
    round_token(args, first_row + token, rank);
  }
}

}  // namespace graft::cuda
