// The matmul in float32, on the exact values of the canonical weights. Each lane computes one row
// of the weight. The warps of a block take the columns round-robin, 32 at a time, and their sums
// are added in order. For batch invariance, the number of warps must depend only on the number of
// columns.

#include "backend/cuda/kernels/block_values.cuh"
#include "backend/cuda/kernels/segments.cuh"

namespace graft::cuda {
namespace {

constexpr int kPlainMaxThreads = kPlainMaxWarps * kWarpSize;

using Tile = float[kPlainTile][kPlainTile];
using Octet = float[kOctet];

extern __shared__ __align__(16) Tile tiles[];  // one for each warp: first x, and then its sums

GRAFT_DEVICE WeightView view_of_adapter(const std::byte* data, Encoding encoding, int rows,
                                        int cols) {
  return {.data = data, .rows = rows, .cols = cols, .encoding = encoding};
}

GRAFT_DEVICE void decode_dense(const WeightView& weight, int row, int octet, Octet& out) {
  const std::size_t index = static_cast<std::size_t>(octet) * weight.rows + row;
  if (weight.encoding == Encoding::kF32) {
    const float4* values = reinterpret_cast<const float4*>(weight.data) + 2 * index;
#pragma unroll
    for (int i = 0; i < kOctet; i += 4) {
      const float4 four = __ldg(values + i / 4);
      out[i] = four.x, out[i + 1] = four.y, out[i + 2] = four.z, out[i + 3] = four.w;
    }
    return;
  }
  const uint4 pairs = __ldg(reinterpret_cast<const uint4*>(weight.data) + index);
  const std::uint32_t words[] = {pairs.x, pairs.y, pairs.z, pairs.w};
  if (weight.encoding == Encoding::kBf16) {
#pragma unroll
    for (int i = 0; i < kOctet; i += 2) {
      out[i] = __uint_as_float(words[i / 2] << 16);
      out[i + 1] = __uint_as_float(words[i / 2] & 0xFFFF0000);
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < kOctet; ++i) out[i] = half_to_float(words[i / 2] >> (i % 2 * 16));
  if (weight.encoding == Encoding::kScaledF16) {
    const float scale = __ldg(row_scales_of(weight.data, weight.rows, weight.cols) + row);
#pragma unroll
    for (float& value : out) value *= scale;
  }
}

// The codes' values before zeros and scales.
GRAFT_DEVICE void decode_codes(const WeightView& weight, int row, int octet, Octet& out) {
  const std::size_t index = static_cast<std::size_t>(octet) * weight.rows + row;
  if (bits_of(weight.encoding) == 4) {
    const std::uint32_t word = __ldg(reinterpret_cast<const std::uint32_t*>(weight.data) + index);
    if (weight.encoding == Encoding::kInt4) {
#pragma unroll
      for (int i = 0; i < kOctet; ++i) out[i] = static_cast<float>(word >> (4 * i) & 15);
    } else {
      const auto* table = static_cast<const float*>(weight.table);
#pragma unroll
      for (int i = 0; i < kOctet; ++i) out[i] = __ldg(table + (word >> (4 * i) & 15));
    }
    return;
  }
  const uint2 words = __ldg(reinterpret_cast<const uint2*>(weight.data) + index);
  const auto code = [&](int i) { return (i < 4 ? words.x : words.y) >> (i % 4 * 8) & 255; };
  if (weight.encoding == Encoding::kInt8) {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) out[i] = static_cast<float>(code(i));
  } else {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) out[i] = e4m3_to_float(code(i));
  }
}

GRAFT_DEVICE void decode(const WeightView& weight, int row, int octet, Octet& out) {
  if (weight.encoding >= Encoding::kScaledF16) return decode_dense(weight, row, octet, out);
  if (weight.has_blocks()) return decode_blocks(weight, row, octet, out);
  decode_codes(weight, row, octet, out);
  float scale = 0;
  float zero = 0;
  const auto enter_group_of = [&](int col) {
    const std::size_t index =
        static_cast<std::size_t>(__ldg(weight.groups + col)) * weight.rows + row;
    scale = __ldg(weight.scales + index);
    if (weight.zeros != nullptr) zero = __ldg(weight.zeros + index);
  };
  if (weight.splits_octets) {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      enter_group_of(octet * kOctet + i);
      out[i] = (out[i] - zero) * scale;
    }
  } else {
    enter_group_of(octet * kOctet);
#pragma unroll
    for (float& value : out) value = (value - zero) * scale;
  }
}

// `x` is aligned to 16 bytes.
GRAFT_DEVICE float add_products(float sum, const Octet& weights, const float* x) {
#pragma unroll
  for (int i = 0; i < kOctet; i += 4) {
    const float4 four = *reinterpret_cast<const float4*>(x + i);
    sum = fmaf(weights[i], four.x, sum);
    sum = fmaf(weights[i + 1], four.y, sum);
    sum = fmaf(weights[i + 2], four.z, sum);
    sum = fmaf(weights[i + 3], four.w, sum);
  }
  return sum;
}

// Unrolled loops over tokens test for their end only at these counts, which saves instructions.
constexpr bool may_stop_at(int token) { return token > 0 && (token <= 2 || token % 4 == 0); }

// Copies column `col` of x into the Tile column at `out`, or zeros if col >= cols.
GRAFT_DEVICE void copy_column(const float* x, int cols, int col, int num_tokens, float* out) {
  constexpr int kAtOnce = 8;
  const float* const end = out + num_tokens * kPlainTile;
  if (col >= cols) {
#pragma unroll 1
    for (; out != end; out += kPlainTile) *out = 0;
    return;
  }
  x += col;
#pragma unroll 1
  for (int left = num_tokens; left >= kAtOnce; left -= kAtOnce) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i, out += kPlainTile, x += cols) *out = __ldg(x);
  }
#pragma unroll 1
  for (; out != end; out += kPlainTile, x += cols) *out = __ldg(x);
}

// Leaves each warp's sums in its tile, as [token, lane].
GRAFT_DEVICE void multiply(const WeightView& weight, int row, const float* x, int num_tokens) {
  const int lane = threadIdx.x % kWarpSize;
  Tile& tile = tiles[threadIdx.x / kWarpSize];
  if (num_tokens > 2) {
#pragma unroll 1
    for (int token = num_tokens; token % 4 != 0; ++token) tile[token][lane] = 0;
  }
  float sums[kPlainTile] = {};
#pragma unroll 1
  for (int first = threadIdx.x - lane; first < weight.cols; first += blockDim.x) {
    // A weight with a column order has a multiple of 32 columns.
    const int input = weight.order == nullptr ? first + lane : __ldg(weight.order + first + lane);
    copy_column(x, weight.cols, input, num_tokens, &tile[0][lane]);
    __syncwarp();
    const int count = min(weight.cols - first, kPlainTile);
#pragma unroll 1
    for (int col = 0; col < count; col += kOctet) {
      Octet weights;
      decode(weight, row, static_cast<unsigned>(first + col) / kOctet, weights);
#pragma unroll
      for (int token = 0; token < kPlainTile; ++token) {
        if (may_stop_at(token) && token >= num_tokens) break;
        sums[token] = add_products(sums[token], weights, &tile[token][col]);
      }
    }
    __syncwarp();
  }
#pragma unroll
  for (int token = 0; token < kPlainTile; ++token) {
    if (may_stop_at(token) && token >= num_tokens) break;
    tile[token][lane] = sums[token];
  }
  __syncthreads();
}

GRAFT_DEVICE float sum_of_warps(int token) {
  const int lane = threadIdx.x % kWarpSize;
  float sum = tiles[0][token][lane];
#pragma unroll 1
  for (unsigned warp = 1; warp < blockDim.x / kWarpSize; ++warp) sum += tiles[warp][token][lane];
  return sum;
}

GRAFT_DEVICE float* low_rank_row(const LowRankRows& rows, const MatmulProblem& problem, int token) {
  return rows.floats + static_cast<std::size_t>(problem.first_scratch_row + token) * rows.cols;
}

GRAFT_DEVICE float times_b(const MatmulSegment& segment, int rows, int row, const float* low_rank) {
  const WeightView b = view_of_adapter(segment.lora_b, segment.b_encoding, rows, segment.rank);
  float sum = 0;
#pragma unroll 1
  for (int octet = 0; octet * kOctet < segment.rank; ++octet) {
    Octet weights;
    decode_dense(b, row, octet, weights);
    sum = add_products(sum, weights, low_rank + octet * kOctet);
  }
  return sum;
}

}  // namespace

GRAFT_KERNEL(kPlainMaxThreads, 1) plain_low_rank(const LowRankArgs args) {
  const MatmulProblem problem = args.problems[blockIdx.y];
  if (problem.num_tokens == 0 || problem.weight.is_fragments) return;
  const LowRankWork work = find_low_rank_work(args, problem);
  if (work.is_spare()) return;
  const MatmulSegment& segment = work.segment;
  const int cols = problem.weight.cols;
  const int row = work.first_rank + threadIdx.x % kWarpSize;
  WeightView a = view_of_adapter(segment.lora_a, segment.a_encoding, segment.rank, cols);
  __builtin_assume(a.encoding >= Encoding::kScaledF16);
  multiply(a, min(row, segment.rank - 1),
           problem.x + static_cast<std::size_t>(work.first_token) * cols, work.num_tokens);
#pragma unroll 1
  for (int token = threadIdx.x / kWarpSize; token < work.num_tokens;
       token += blockDim.x / kWarpSize) {
    low_rank_row(args.out, problem, work.first_token + token)[row] =
        row < segment.rank ? sum_of_warps(token) : 0.0F;
  }
}

GRAFT_KERNEL(kPlainMaxThreads, 1) plain_matmul(const PlainMatmulArgs args) {
  const MatmulProblem problem = args.problems[blockIdx.y];
  const WeightView& weight = problem.weight;
  const int first_token = blockIdx.x % args.num_token_tiles * args.tile_tokens;
  const int first_row = blockIdx.x / args.num_token_tiles * kPlainTile;
  const int num_tokens = min(problem.num_tokens - first_token, args.tile_tokens);
  if (num_tokens <= 0 || weight.is_fragments || first_row >= weight.rows) return;
  const int row = first_row + threadIdx.x % kWarpSize;
  multiply(weight, min(row, weight.rows - 1),
           problem.x + static_cast<std::size_t>(first_token) * weight.cols, num_tokens);

  int index = find_segment(problem, [&](int begin, int) { return begin <= first_token; });
  if (row >= weight.rows) return;
  MatmulSegment segment = problem.segments[index];
#pragma unroll 1
  for (int i = threadIdx.x / kWarpSize; i < num_tokens; i += blockDim.x / kWarpSize) {
    const int token = first_token + i;
    while (token >= segment.end) segment = problem.segments[++index];
    float value = sum_of_warps(i);
    if (segment.rank > 0) {
      const float* low_rank = low_rank_row(args.low_rank, problem, token);
      value = fmaf(times_b(segment, weight.rows, row, low_rank), segment.scale, value);
    }
    problem.out[static_cast<std::size_t>(token) * weight.rows + row] =
        apply_gain_and_bias(value, segment.gain, segment.bias, row);
  }
}

}  // namespace graft::cuda
