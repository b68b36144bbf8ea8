#pragma once

#include "backend/cuda/kernels/block_decoders.cuh"
#include "backend/cuda/kernels/decoders.cuh"
#include "backend/cuda/kernels/matmul_epilogue.cuh"

// What the two matmuls on tensor cores share. A work item is 128 rows of a weight, which are the
// instruction's A operand, for one tile of tokens, and over one part of K or all of it.
//
// Determinism: each part of the K dimension (see part_cols) is accumulated from zero in one chain
// of mma steps, and the parts are added in order. So results do not depend on the tile size, or on
// whether the parts are separate work items (split-K).

namespace graft::cuda {

extern __shared__ __align__(1024) std::byte matmul_memory[];

// In a panel of x, a token's eight octets are swizzled: octet i is at position i ^ (token % 8).
// wgmma expects this layout, and ldmatrix reads it without bank conflicts.
inline constexpr int kPanelOctets = kPanelCols / kOctet;
inline constexpr int kPanelRowBytes = 2 * kPanelCols;

template <int kTokens>
constexpr unsigned offset_of_octet(unsigned token, unsigned octet) {
  return (octet / kPanelOctets * kTokens + token) * kPanelRowBytes + (octet ^ token) % 8 * 16;
}

// Calls `use` with the weight's decoder. Every decoder's main loop is compiled into the same
// kernel, so that one launch can mix encodings.
template <class Use>
GRAFT_DEVICE void with_decoder(const WeightView& weight, const Use& use) {
  const int shift = weight.slot_shift;
  if (has_own_loop(weight.encoding, shift)) {
    use(Decoder<Int4Codes, true>({}, shift));
  } else if (weight.encoding == Encoding::kInt4) {
    use(Decoder<Int4Codes>({}, shift));
  } else if (weight.encoding == Encoding::kInt8) {
    use(Decoder<Int8Codes>({}, shift));
  } else if (weight.encoding == Encoding::kFp8) {
    use(Decoder<Fp8Codes>({}, shift));
  } else if (weight.encoding == Encoding::kCodebook) {
    use(Decoder<CodebookCodes>(CodebookCodes(weight.table), shift));
  } else if (weight.encoding == Encoding::kBlocks4) {
    use(BlockDecoder<Encoding::kBlocks4>(weight));
  } else if (weight.encoding == Encoding::kBlocks8) {
    use(BlockDecoder<Encoding::kBlocks8>(weight));
  } else if (weight.encoding == Encoding::kOtherBlocks) {
    use(BlockDecoder<Encoding::kOtherBlocks>(weight));
  } else {
    use(Decoder<DenseCodes>({}, shift));
  }
}

// The columns that a work item sums.
struct ColumnRange {
  int begin;
  int end;
  int part_cols;
};

struct WorkItem {
  int problem;
  int part;
  int num_parts;
  OutputTile tile;
  ColumnRange columns;

  [[nodiscard]] GRAFT_DEVICE bool is_spare() const {
    return tile.num_tokens <= 0 || tile.num_rows <= 0 || part >= num_parts;
  }
};

// MatmulArgs describes the order of the work items.
template <int kTokens>
GRAFT_DEVICE WorkItem find_work(const MatmulArgs& args, unsigned index) {
  const auto take = [&](unsigned count) {
    if (count == 1) return 0;
    const int digit = index % count;
    index /= count;
    return digit;
  };
  const int part = take(args.num_parts);
  const int tile_in_band = take(args.band_tiles);
  const int joined_block = take(args.num_row_blocks);
  const int first_token = (take(args.num_bands) * args.band_tiles + tile_in_band) * kTokens;
  int row_block = joined_block;
#pragma unroll
  for (const int start : args.joined_starts) {
    if (start == 0 || joined_block < start) continue;
    ++index;
    row_block = joined_block - start;
  }
  const MatmulProblem& problem = args.problems[index];
  const WeightView& weight = problem.weight;
  const int first_row = row_block * kBlockRows;
  const int num_rows = weight.is_fragments ? min(weight.rows - first_row, kBlockRows) : 0;
  WorkItem work{
      .problem = static_cast<int>(index),
      .part = part,
      .num_parts = args.num_parts == 1 ? 1 : count_parts(weight.packed_cols),
      .tile = {first_row, num_rows, first_token, min(problem.num_tokens - first_token, kTokens)},
      .columns = {0, weight.packed_cols, part_cols(weight.packed_cols)}};
  if (work.num_parts > 1) {
    work.columns.begin = part * work.columns.part_cols;
    work.columns.end = min(work.columns.begin + work.columns.part_cols, work.columns.end);
  }
  return work;
}

// The split-K reduction, which each warp does for its own outputs. It stores its totals. The last
// of the parts' warps to arrive sets `totals` to the sum of all parts and returns true.
template <int kTiles>
GRAFT_DEVICE bool add_parts(const MatmulArgs& args, unsigned index, const WorkItem& work,
                            float (&totals)[kTiles][4]) {
  constexpr int kPartStride = kTiles * kMatmulThreads;
  const std::size_t first_item = index - work.part;
  float4* parts =
      reinterpret_cast<float4*>(args.partial_sums) + first_item * kPartStride + threadIdx.x;
#pragma unroll
  for (int i = 0; i < kTiles; ++i) {
    parts[work.part * kPartStride + i * kMatmulThreads] = {totals[i][0], totals[i][1], totals[i][2],
                                                           totals[i][3]};
  }
  int* counter = args.counters + first_item * kMatmulWarps + threadIdx.x / kWarpSize;
  if (!warp_arrives_last(counter, work.num_parts)) return false;
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) totals[i / 4][i % 4] = 0;
  // To overlap their latencies, as many parts as fit in registers are loaded before any is added.
  constexpr int kAtOnce = std::min(kMaxParts, (kTiles < 8 ? 8 : 16) / kTiles);
#pragma unroll 1
  for (int first = 0; first < work.num_parts; first += kAtOnce, parts += kAtOnce * kPartStride) {
    float4 values[kAtOnce * kTiles] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce * kTiles; ++i) {
      if (first + i / kTiles < work.num_parts) values[i] = __ldcg(parts + i * kMatmulThreads);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce * kTiles; ++i) {
      float(&sum)[4] = totals[i % kTiles];
      sum[0] += values[i].x, sum[1] += values[i].y, sum[2] += values[i].z, sum[3] += values[i].w;
    }
  }
  return true;
}

}  // namespace graft::cuda
