// The tensor-core matmul with mma.sync and cp.async, for every GPU from sm_80 on. A thread block
// takes one work item.

#include "backend/cuda/kernels/matmul.cuh"

namespace graft::cuda {
namespace {

// The products of one warp.
template <int kTileTokens>
class MmaCore {
 public:
  static constexpr int kTokens = kTileTokens;
  // With 64 or more tokens, a warp takes twice the rows and half the tokens. This halves its reads
  // of x, which would otherwise make shared memory the bottleneck.
  static constexpr int kRowTiles = kTokens >= 64 ? 2 : 1;
  static constexpr int kTokenTiles = kTokens / 8 / kRowTiles;

  GRAFT_DEVICE explicit MmaCore(const OutputTile& tile)
      : warp_(uniform_warp_index()),
        has_work_(first_row_tile() * kStep < tile.num_rows && first_token() < tile.num_tokens) {}

  // Where the warp's tiles start in the block's.
  [[nodiscard]] GRAFT_DEVICE int first_row_tile() const { return warp_ * kRowTiles % kMatmulWarps; }
  [[nodiscard]] GRAFT_DEVICE int first_token() const {
    return kRowTiles == 1 ? 0 : warp_ * kRowTiles / kMatmulWarps * kTokenTiles * 8;
  }

  // Adds one stage to `sums`. `weights` is the stage's first row tile.
  template <class Decoder>
  GRAFT_DEVICE void multiply(const Decoder& decoder, const std::byte* x, const std::byte* weights,
                             int row_tile_bytes) {
    if (!has_work_) return;
    constexpr int kSteps = Decoder::kSteps;
    const unsigned lane = threadIdx.x % kWarpSize;
    // The widest tile has too few registers to decode both halves of a chunk at once. The longest
    // decoder is repeated only for narrow tiles, which it limits, to keep the build short.
    constexpr bool kIsLong = Decoder::kEncoding == Encoding::kOtherBlocks;
#pragma unroll(kTokens == kMaxTileTokens || (kIsLong && kTokens > 16) ? 1 : 2)
    for (int half = 0; half < 2; ++half) {
      Fragment a[kRowTiles][kSteps];
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) {
        decoder.decode(weights + (first_row_tile() + r) * row_tile_bytes, half, a[r]);
      }
#pragma unroll
      for (int step = 0; step < kSteps; step += kStepsPerLoad) {
        const unsigned octet = 2 * (half * kSteps + step) + lane / 8 % (2 * kStepsPerLoad);
        const unsigned token = first_token() + lane / 16 % kTilesPerLoad * 8 + lane % 8;
        const std::uint32_t address = shared_address(x) + offset_of_octet<kTokens>(token, octet);
#pragma unroll
        for (int t = 0; t < kTokenTiles; t += kTilesPerLoad) {
          Half2 b[4];
          load_matrices(b, address + t * 8 * kPanelRowBytes);
#pragma unroll
          for (int i = 0; i < 2; ++i) {
#pragma unroll
            for (int r = 0; r < kRowTiles; ++r) {
              mma(sums[r * kTokenTiles + t + i % kTilesPerLoad], a[r][step + i % kStepsPerLoad],
                  b[2 * i], b[2 * i + 1]);
            }
          }
        }
      }
    }
  }

  float sums[kRowTiles * kTokenTiles][4];

 private:
  // One ldmatrix feeds two mma instructions. Where possible they belong to different token tiles,
  // so that they do not depend on the same accumulator.
  static constexpr int kTilesPerLoad = std::min(kTokenTiles, 2);
  static constexpr int kStepsPerLoad = 2 / kTilesPerLoad;

  unsigned warp_;
  bool has_work_;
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
    for (int chunk = 0; chunk < kAhead; ++chunk) {
      fetch(chunk, chunk * kShape.stage_bytes);
    }
  }

  // Runs the main loop. start() must have been called on a Pipeline with the same arguments.
  template <int kTiles>
  GRAFT_DEVICE void run(Core& core, float (&totals)[kTiles][4]) {
    weights_ += kAhead * chunk_bytes_;
    x_ += kAhead * Decoder::kCols;
    int read_offset = 0;
    int write_offset = kAhead * kShape.stage_bytes;
#pragma unroll 1
    for (int chunk = 0; chunk < num_chunks_;) {
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) core.sums[i / 4][i % 4] = 0;
      const int end = min(chunk + part_chunks_, num_chunks_);
#pragma unroll 1
      do {
        wait_for_copies<kAhead - 1>();
        // Now every thread's copies have arrived, and no warp still reads the stage to be refilled.
        __syncthreads();
        fetch(chunk + kAhead, write_offset);
        const std::byte* stage = matmul_memory + read_offset;
        core.multiply(decoder_, stage, stage + kShape.x_bytes, kShape.row_tile_bytes);
        write_offset = read_offset;
        read_offset = next_stage(read_offset);
      } while (++chunk < end);
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) totals[i / 4][i % 4] += core.sums[i / 4][i % 4];
    }
  }

 private:
  static constexpr PipelineShape kShape =
      pipeline_shape(Decoder::kEncoding, Decoder::kLeastSlotShift, Core::kTokens);
  static constexpr int kAhead = kShape.num_stages - 1;  // stages in flight while one is multiplied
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
      const std::uint32_t stage = shared_address(matmul_memory) + stage_offset;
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

template <class Core>
GRAFT_DEVICE void matmul_block(const MatmulArgs& args) {
  const WorkItem work = find_work<Core::kTokens>(args, blockIdx.x);
  if (work.is_spare()) return;
  const MatmulProblem& problem = args.problems[work.problem];
  with_decoder(problem.weight, [&]<class Decoder>(const Decoder& decoder) {
    Pipeline<Core, Decoder>(decoder, problem, work.tile, work.columns).start();
  });
  Core core(work.tile);
  const auto epilogue_of = [&](int row_tile) {
    return Epilogue<Core::kTokenTiles>(problem, work.tile, core.first_row_tile() + row_tile,
                                       core.first_token());
  };
  if (work.part == 0) {
#pragma unroll 1
    for (int r = 0; r < Core::kRowTiles; ++r) epilogue_of(r).prefetch_terms();
  }
  float totals[Core::kRowTiles * Core::kTokenTiles][4] = {};
  with_decoder(problem.weight, [&]<class Decoder>(const Decoder& decoder) {
    Pipeline<Core, Decoder>(decoder, problem, work.tile, work.columns).run(core, totals);
  });
  if (work.num_parts > 1 && !add_parts(args, blockIdx.x, work, totals)) return;
#pragma unroll
  for (int r = 0; r < Core::kRowTiles; ++r) {
    const auto epilogue = epilogue_of(r);
    epilogue.finish(totals + r * Core::kTokenTiles, epilogue.load_scales(), true, args.low_rank);
  }
}

}  // namespace

#define GRAFT_MATMUL_KERNEL(tokens)                               \
  GRAFT_KERNEL(kMatmulThreads, blocks_per_multiprocessor(tokens)) \
  matmul_mma_##tokens(const MatmulArgs args) { matmul_block<MmaCore<tokens>>(args); }

GRAFT_MATMUL_KERNEL(8)
GRAFT_MATMUL_KERNEL(16)
GRAFT_MATMUL_KERNEL(32)
GRAFT_MATMUL_KERNEL(64)
GRAFT_MATMUL_KERNEL(128)

}  // namespace graft::cuda
