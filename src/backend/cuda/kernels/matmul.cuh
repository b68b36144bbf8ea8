#pragma once

#include "backend/cuda/kernels/block_decoders.cuh"
#include "backend/cuda/kernels/decoders.cuh"
#include "backend/cuda/kernels/matmul_epilogue.cuh"

// The matmul on tensor cores. A thread block computes 128 rows of a weight, which are the
// instruction's A operand, for Core::kTokens tokens.
//
// Determinism: each part of the K dimension (see part_cols) is accumulated from zero in one chain
// of mma steps, and the parts are added in order. So results do not depend on the tile size, or on
// whether the parts run in separate thread blocks (split-K).
//
// A Core issues the instructions. It has:
//   kTokens, kIsWgmma
//   kRowTiles, kTokenTiles   how many tiles of 16 rows and of 8 tokens a warp has
//   sums                     [kRowTiles * kTokenTiles][4], in the layout of an mma
//   first_row_tile(), first_token()   where the warp's tiles start in the block's
//   publish_copies()         makes the thread's finished copies visible to the instruction
//   multiply(decoder, x, weights, row_tile_bytes)   adds one stage to `sums`
//   wait()                   after which `sums` may be used

namespace graft::cuda {

// In a stage, x is stored as panels of [tokens, 64]. A token's eight octets are swizzled: octet i
// is at position i ^ (token % 8). wgmma expects this layout, and ldmatrix reads it without bank
// conflicts.
inline constexpr int kPanelOctets = 8;
inline constexpr int kPanelRowBytes = 128;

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

// The columns that a block sums.
struct ColumnRange {
  int begin;
  int end;
  int part_cols;
};

// Streams chunks of x and of the weight through a ring of stages in shared memory.
template <class Core, class Decoder>
class Pipeline {
 public:
  GRAFT_DEVICE Pipeline(const Decoder& decoder, const MatmulProblem& problem,
                        const OutputTile& tile, const ColumnRange& columns)
      : decoder_(decoder),
        chunk_bytes_(decoder.chunk_bytes()),
        num_chunks_((columns.end - columns.begin) / Decoder::kCols),
        part_chunks_(columns.part_cols / Decoder::kCols),
        tokens_left_(tile.num_tokens - static_cast<int>(threadIdx.x / kOctets)),
        x_pass_stride_(kPassTokens * problem.half_cols) {
    // A warp copies one row tile. Past the weight's end it copies the last one again.
    const int row = min(static_cast<int>(threadIdx.x / kWarpSize * kStep), tile.num_rows - 1);
    const std::size_t chunk = static_cast<std::size_t>((tile.first_row + row) / kStep) *
                                  (problem.weight.packed_cols / Decoder::kCols) +
                              columns.begin / Decoder::kCols;
    weights_ = problem.weight.data + chunk * chunk_bytes_ + threadIdx.x % kWarpSize * 16;
    const std::size_t token = tile.first_token + threadIdx.x / kOctets;
    x_ =
        problem.half_x + token * problem.half_cols + columns.begin + threadIdx.x % kOctets * kOctet;
  }

  // Starts to fill the first stages.
  GRAFT_DEVICE void start() {
#pragma unroll 1
    for (int chunk = 0; chunk < kShape.num_ahead; ++chunk) {
      fetch(chunk, chunk * kShape.stage_bytes);
    }
  }

  // Runs the main loop. start() must have been called on a Pipeline with the same arguments.
  template <int kTiles>
  GRAFT_DEVICE void run(Core& core, float (&totals)[kTiles][4]) {
    weights_ += kShape.num_ahead * chunk_bytes_;
    x_ += kShape.num_ahead * Decoder::kCols;
    int read_offset = 0;
    int write_offset = kShape.num_ahead * kShape.stage_bytes;
#pragma unroll 1
    for (int chunk = 0; chunk < num_chunks_;) {
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) core.sums[i / 4][i % 4] = 0;
      const int end = min(chunk + part_chunks_, num_chunks_);
#pragma unroll 1
      do {
        wait_for_copies<kShape.num_ahead - 1>();
        Core::publish_copies();
        // Now every thread's copies have arrived, and no warp still reads the stage to be refilled.
        __syncthreads();
        fetch(chunk + kShape.num_ahead, write_offset);
        const std::byte* stage = matmul_memory + kMatmulHeaderBytes + read_offset;
        core.multiply(decoder_, stage, stage + kShape.x_bytes, kShape.row_tile_bytes);
        write_offset = Core::kIsWgmma ? next_stage(write_offset) : read_offset;
        read_offset = next_stage(read_offset);
      } while (++chunk < end);
      core.wait();
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) totals[i / 4][i % 4] += core.sums[i / 4][i % 4];
    }
  }

 private:
  static constexpr PipelineShape kShape =
      pipeline_shape(Decoder::kEncoding, Decoder::kLeastSlotShift, Core::kTokens, Core::kIsWgmma);
  static constexpr int kOctets = Decoder::kCols / kOctet;
  // Tokens that the block copies per pass.
  static constexpr int kPassTokens = kMatmulThreads / kOctets;

  GRAFT_DEVICE static int next_stage(int offset) {
    return offset == (kShape.num_stages - 1) * kShape.stage_bytes ? 0 : offset + kShape.stage_bytes;
  }

  // Past the last chunk this commits an empty cp.async group, so that every wait can use the same
  // group count.
  GRAFT_DEVICE void fetch(int chunk, int stage_offset) {
    if (chunk < num_chunks_) {
      const std::uint32_t stage = shared_address(matmul_memory) + kMatmulHeaderBytes + stage_offset;
      const int lane_offset = threadIdx.x % kWarpSize * 16;
      const std::uint32_t to =
          stage + kShape.x_bytes + threadIdx.x / kWarpSize * kShape.row_tile_bytes + lane_offset;
#pragma unroll
      for (int at = 0; at < kShape.row_tile_bytes; at += kLoadBytes) {
        if (at < least_chunk_bytes(Decoder::kEncoding) || at + lane_offset < chunk_bytes_) {
          copy_async(to + at, weights_ + at);
        }
      }
      const unsigned token = threadIdx.x / kOctets;
      const std::uint32_t x_to =
          stage + offset_of_octet<Core::kTokens>(token, threadIdx.x % kOctets);
      const std::uint16_t* from = x_;
#pragma unroll
      for (int first = 0; first < Core::kTokens; first += kPassTokens, from += x_pass_stride_) {
        if (Core::kTokens >= kPassTokens || token < Core::kTokens) {
          copy_async(x_to + first * kPanelRowBytes, from, first < tokens_left_);
        }
        // Keeps the compiler from holding each pass's offset in separate registers.
        asm volatile("" : "+l"(from));
      }
    }
    commit_copies();
    weights_ += chunk_bytes_;
    x_ += Decoder::kCols;
  }

  Decoder decoder_;
  int chunk_bytes_;
  int num_chunks_;
  int part_chunks_;
  int tokens_left_;  // counted from the first token that this thread copies
  int x_pass_stride_;
  const std::byte* weights_;  // this thread's next source address, as is x_
  const std::uint16_t* x_;
};

// The split-K reduction. Every block stores its totals. The last block of the output tile to arrive
// sets `totals` to the sum of all parts and returns true. The others return false.
template <int kTiles>
GRAFT_DEVICE bool add_parts(const MatmulArgs& args, int num_parts, float (&totals)[kTiles][4]) {
  constexpr int kPartStride = kTiles * kMatmulThreads;
  const unsigned tile = (blockIdx.y * gridDim.x + blockIdx.x) / args.num_parts;
  float4* parts = reinterpret_cast<float4*>(args.partial_sums) +
                  static_cast<std::size_t>(tile) * args.num_parts * kPartStride + threadIdx.x;
  float4* own = parts + blockIdx.x % args.num_parts * kPartStride;
#pragma unroll
  for (int i = 0; i < kTiles; ++i) {
    own[i * kMatmulThreads] = {totals[i][0], totals[i][1], totals[i][2], totals[i][3]};
  }
  if (!arrives_last(args.counters + tile, num_parts)) return false;
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) totals[i / 4][i % 4] = 0;
  // To overlap their latencies, as many parts as fit in registers are loaded before any is added.
  constexpr int kAtOnce = std::min(kMaxParts, 16 / kTiles);
#pragma unroll 1
  for (int first = 0; first < num_parts; first += kAtOnce, parts += kAtOnce * kPartStride) {
    float4 values[kAtOnce * kTiles] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce * kTiles; ++i) {
      if (first + i / kTiles < num_parts) values[i] = __ldcg(parts + i * kMatmulThreads);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce * kTiles; ++i) {
      float(&sum)[4] = totals[i % kTiles];
      sum[0] += values[i].x, sum[1] += values[i].y, sum[2] += values[i].z, sum[3] += values[i].w;
    }
  }
  return true;
}

// The work that a thread block's grid index selects.
struct BlockCoords {
  int problem;
  int row_block;
  int token_tile;
  int part;
};

GRAFT_DEVICE BlockCoords block_coords(const MatmulArgs& args) {
  unsigned index = blockIdx.x;
  const auto take = [&](unsigned count) {
    const int digit = index % count;
    index /= count;
    return digit;
  };
  const int part = take(args.num_parts);
  const int tile_in_band = take(args.band_tiles);
  const int row_block = take(args.num_row_blocks);
  BlockCoords place{static_cast<int>(blockIdx.y), row_block,
                    static_cast<int>(index) * args.band_tiles + tile_in_band, part};
#pragma unroll
  for (const int start : args.joined_starts) {
    if (start == 0 || row_block < start) continue;
    ++place.problem;
    place.row_block = row_block - start;
  }
  return place;
}

template <class Core>
GRAFT_DEVICE void matmul_block(const MatmulArgs& args) {
  const BlockCoords place = block_coords(args);
  const MatmulProblem problem = args.problems[place.problem];
  const int first_row = place.row_block * kBlockRows;
  const int first_token = place.token_tile * Core::kTokens;
  const WeightView& weight = problem.weight;
  if (first_token >= problem.num_tokens || !weight.is_fragments || first_row >= weight.rows) return;
  const OutputTile tile{first_row, min(weight.rows - first_row, kBlockRows), first_token,
                        min(problem.num_tokens - first_token, Core::kTokens)};
  ColumnRange columns{0, weight.packed_cols, part_cols(weight.packed_cols)};
  const int num_parts = args.num_parts == 1 ? 1 : count_parts(weight.packed_cols);
  if (place.part >= num_parts) return;
  if (num_parts > 1) {
    columns.begin = place.part * columns.part_cols;
    columns.end = min(columns.begin + columns.part_cols, columns.end);
  }

  with_decoder(weight, [&]<class Decoder>(const Decoder& decoder) {
    Pipeline<Core, Decoder>(decoder, problem, tile, columns).start();
  });
  Epilogue(problem, tile).prepare(place.part == 0);
  Core core(tile);
  float totals[Core::kRowTiles * Core::kTokenTiles][4] = {};
  with_decoder(weight, [&]<class Decoder>(const Decoder& decoder) {
    Pipeline<Core, Decoder>(decoder, problem, tile, columns).run(core, totals);
  });
  __syncthreads();
  if (num_parts > 1 && !add_parts(args, num_parts, totals)) return;

  const int row = core.first_row_tile() * kStep + threadIdx.x % kWarpSize / 4;
  const int token = core.first_token() + threadIdx.x % 4 * 2;
#pragma unroll
  for (int i = 0; i < Core::kRowTiles * Core::kTokenTiles; ++i) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      Epilogue::put(row + i / Core::kTokenTiles * kStep + j / 2 * 8,
                    token + i % Core::kTokenTiles * 8 + j % 2, totals[i][j]);
    }
  }
  // The problem is read again, so that the main loop need not keep it in registers.
  const MatmulProblem again = args.problems[place.problem];
  Epilogue(again, tile).finish(args.low_rank);
}

#define GRAFT_MATMUL_KERNEL(name, Core, tokens)                   \
  GRAFT_KERNEL(kMatmulThreads, blocks_per_multiprocessor(tokens)) \
  name##_##tokens(const MatmulArgs args) { matmul_block<Core<tokens>>(args); }

}  // namespace graft::cuda
