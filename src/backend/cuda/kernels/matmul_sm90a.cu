// The tensor-core matmul for Hopper. Thread blocks are persistent, and their warps are specialized:
// one copies weights, one copies x, and eight multiply. They meet only at the mbarriers of a ring
// of stages, so the copies of a work item overlap the epilogue of the one before. The first weights
// arrive while earlier kernels still run.

#include "backend/cuda/kernels/bulk_copies.cuh"
#include "backend/cuda/kernels/overlap.cuh"
#include "backend/cuda/kernels/wgmma.cuh"

namespace graft::cuda {
namespace {

constexpr int kNumProducers = 2;

// A warp's position in the ring of stages.
class Ring {
 public:
  GRAFT_DEVICE explicit Ring(const HopperMatmulArgs& args) : args_(args) {}

  // All threads must call this first.
  GRAFT_DEVICE static void init(int num_stages) {
    if (threadIdx.x < num_stages) {
      init_barrier(full_barrier(threadIdx.x), kNumProducers);
      init_barrier(full_barrier(threadIdx.x) + kBarrierBytes, kMatmulWarps);
      publish_barriers();
    }
    __syncthreads();
  }

  [[nodiscard]] GRAFT_DEVICE const std::byte* stage() const {
    return matmul_memory + kHopperHeaderBytes + index_ * args_.stage_bytes;
  }
  [[nodiscard]] GRAFT_DEVICE std::uint32_t full() const { return full_barrier(index_); }
  [[nodiscard]] GRAFT_DEVICE std::uint32_t empty() const { return full() + kBarrierBytes; }
  GRAFT_DEVICE void wait_until_full() const { wait_for_phase(full(), parity_); }
  GRAFT_DEVICE void wait_until_empty() const { wait_for_phase(empty(), parity_ ^ 1); }

  GRAFT_DEVICE void advance() {
    if (++index_ < args_.num_stages) return;
    index_ = 0;
    parity_ ^= 1;
  }

 private:
  GRAFT_DEVICE static std::uint32_t full_barrier(int index) {
    return shared_address(matmul_memory) + 2 * kBarrierBytes * index;
  }

  const HopperMatmulArgs& args_;
  int index_ = 0;
  std::uint32_t parity_ = 0;
};

// Calls visit(index, item, problem) for each of the thread block's work items.
template <int kTokens, class Visit>
GRAFT_DEVICE void for_each_item(const HopperMatmulArgs& args, const Visit& visit) {
#pragma unroll 1
  for (int index = blockIdx.x; index < args.num_items; index += gridDim.x) {
    const WorkItem work = find_work<kTokens>(args.common, index);
    if (!work.is_spare()) visit(index, work, args.common.problems[work.problem]);
  }
}

template <int kTokens>
GRAFT_DEVICE void copy_weights(const HopperMatmulArgs& args) {
  Ring ring(args);
  for_each_item<kTokens>(args, [&](int, const WorkItem& work, const MatmulProblem& problem) {
    const WeightView& weight = problem.weight;
    const int cols = chunk_cols(weight.encoding);
    const int size_bytes = weight.has_blocks() ? weight.blocks.chunk_bytes
                                               : chunk_bytes(weight.encoding, weight.slot_shift);
    const int num_row_tiles = (work.tile.num_rows + kStep - 1) / kStep;
    const int row_tile_bytes = weight.packed_cols / cols * size_bytes;
    const std::byte* from = weight.data + work.columns.begin / cols * size_bytes +
                            static_cast<std::size_t>(work.tile.first_row / kStep) * row_tile_bytes;
#pragma unroll 1
    for (int col = work.columns.begin; col < work.columns.end; col += cols, from += size_bytes) {
      ring.wait_until_empty();
      if (is_elected()) {
        const std::uint32_t to = shared_address(ring.stage()) + kTokens * 2 * cols;
        arrive_and_expect(ring.full(), num_row_tiles * size_bytes);
#pragma unroll
        for (int r = 0; r < kMatmulWarps && r < num_row_tiles; ++r) {
          copy_bulk(to + r * size_bytes, from + r * row_tile_bytes, size_bytes, ring.full());
        }
      }
      ring.advance();
    }
  });
}

template <int kTokens>
GRAFT_DEVICE void copy_inputs(const HopperMatmulArgs& args) {
  Ring ring(args);
  for_each_item<kTokens>(args, [&](int, const WorkItem& work, const MatmulProblem& problem) {
    const TensorMap& map = args.inputs[problem.half_input];
    const int row = problem.half_row + work.tile.first_token;
    const int cols = chunk_cols(problem.weight.encoding);
    if (is_elected()) prefetch_map(map);
    wait_for_earlier_kernels();
#pragma unroll 1
    for (int col = work.columns.begin; col < work.columns.end; col += cols) {
      ring.wait_until_empty();
      if (is_elected()) {
        const std::uint32_t to = shared_address(ring.stage());
        arrive_and_expect(ring.full(), kTokens * 2 * cols);
        copy_box(to, map, row, col, ring.full());
        if (cols > kPanelCols) {
          copy_box(to + kTokens * kPanelRowBytes, map, row, col + kPanelCols, ring.full());
        }
      }
      ring.advance();
    }
  });
  wait_for_earlier_kernels();  // in case the block has only spare items
}

// A warp past the weight's last row multiplies whatever its share of the stage holds, since wgmma
// needs all four warps of a group. Its sums are never stored.
template <class Decoder, int kTiles>
GRAFT_DEVICE void sum_columns(const Decoder& decoder, const ColumnRange& columns, Ring& ring,
                              float (&totals)[kTiles][4]) {
  const int own_offset =
      8 * kTiles * 2 * Decoder::kCols + threadIdx.x / kWarpSize * decoder.chunk_bytes();
#pragma unroll 1
  for (int col = columns.begin; col < columns.end;) {
    float sums[kTiles][4] = {};
    const int end = min(col + columns.part_cols, columns.end);
#pragma unroll 1
    do {
      ring.wait_until_full();
      multiply_stage(decoder, shared_address(ring.stage()), ring.stage() + own_offset, sums);
      arrive_if(threadIdx.x % kWarpSize == 0, ring.empty());
      ring.advance();
    } while ((col += Decoder::kCols) < end);
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) totals[i / 4][i % 4] += sums[i / 4][i % 4];
  }
}

template <int kTokens>
GRAFT_DEVICE void multiply(const HopperMatmulArgs& args, int warp) {
  Ring ring(args);
  for_each_item<kTokens>(args, [&](int index, const WorkItem& work, const MatmulProblem& problem) {
    const Epilogue<kTokens / 8> epilogue(problem, work.tile, warp, 0);
    const bool has_terms = epilogue.prefetch_terms();
    wait_for_earlier_kernels();
    const auto scales = epilogue.load_scales();
    float totals[kTokens / 8][4] = {};
    with_decoder(problem.weight,
                 [&](const auto& decoder) { sum_columns(decoder, work.columns, ring, totals); });
    if (work.num_parts > 1 && !add_parts(args.common, index, work, totals)) return;
    epilogue.finish(totals, scales, has_terms, args.common.low_rank);
  });
}

template <int kTokens>
GRAFT_DEVICE void matmul_block(const HopperMatmulArgs& args) {
  constexpr bool kMovesRegisters = kTokens == kMaxTileTokens;
  allow_next_kernel();
  Ring::init(args.num_stages);
  const int warp = uniform_warp_index();
  if (warp < kMatmulWarps) {
    if constexpr (kMovesRegisters) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    multiply<kTokens>(args, warp);
  } else {
    if constexpr (kMovesRegisters) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == kMatmulWarps) copy_weights<kTokens>(args);
    if (warp == kMatmulWarps + 1) copy_inputs<kTokens>(args);
  }
}

}  // namespace

#define GRAFT_MATMUL_KERNEL(tokens)                                                     \
  GRAFT_KERNEL(hopper_matmul_threads(tokens), hopper_blocks_per_multiprocessor(tokens)) \
  matmul_wgmma_##tokens(const __grid_constant__ HopperMatmulArgs args) {                \
    matmul_block<tokens>(args);                                                         \
  }

GRAFT_MATMUL_KERNEL(8)
GRAFT_MATMUL_KERNEL(16)
GRAFT_MATMUL_KERNEL(32)
GRAFT_MATMUL_KERNEL(64)
GRAFT_MATMUL_KERNEL(128)

}  // namespace graft::cuda
