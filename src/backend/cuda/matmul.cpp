#include "backend/cuda/matmul.h"

#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <stdexcept>
#include <string>

#include "backend/cuda/kernels/fragments.h"

namespace graft::cuda {
namespace {

constexpr int kMaxProblemsPerLaunch = 65535;
// With 16 token tiles per band, about 128 concurrent thread blocks read 16 tiles of x and 8 row
// blocks of the weight.
constexpr int kMaxBandTiles = 16;
// The bit of MatmulBounds::loops for the has_own_loop() case. Each lower bit is an Encoding.
constexpr int kOwnLoopBit = static_cast<int>(Encoding::kScaledF16) + 1;

// Launches a grid of [shape.blocks.x, num_problems], split into launches of at most `max_at_once`
// problems.
template <class Args>
void launch_for_problems(Stream& stream, std::string_view kernel, LaunchShape shape, Args args,
                         int num_problems, Start start = Start::kAfterEarlier,
                         int max_at_once = kMaxProblemsPerLaunch) {
  max_at_once = std::clamp(max_at_once, 1, kMaxProblemsPerLaunch);
  for (int first = 0; first < num_problems; first += max_at_once) {
    shape.blocks.y = std::min(max_at_once, num_problems - first);
    stream.launch(kernel, shape, args, start);
    args.problems += shape.blocks.y;
  }
}

// The kernels read their problems before they wait for earlier kernels.
Start start_for(const MatmulTable& table) {
  return table.host_copy.empty() ? Start::kAfterEarlier : Start::kEarly;
}

int count_low_rank_slots(const MatmulTable& table) {
  return (table.max_tokens - 1) / kLowRankTile + table.max_segments;
}

void launch_plain_matmuls(Stream& stream, const MatmulTable& table) {
  const MatmulBounds& bounds = table.bounds;
  const int num_warps = std::clamp(bounds.cols / 256, 1, kPlainMaxWarps);
  const auto shape_of = [&](int num_blocks) {
    return LaunchShape{{num_blocks}, 32 * num_warps, num_warps * kPlainSharedBytesPerWarp};
  };
  LowRankRows low_rank{.cols = round_up(bounds.plain.max_rank, kLowRankTile)};
  if (low_rank.cols > 0) {
    low_rank.floats =
        stream.arena().allocate<float>(product(table.num_scratch_rows, low_rank.cols));
    const int num_slots = count_low_rank_slots(table);
    launch_for_problems(
        stream, "plain_low_rank", shape_of(num_slots * (low_rank.cols / kLowRankTile)),
        LowRankArgs{table.problems, low_rank, nullptr, nullptr, num_slots, 1}, table.num_problems);
  }
  const int tile_tokens = std::clamp(stream.tuning.tile_tokens.value_or(kPlainTile), 1, kPlainTile);
  const int num_tiles = ceil_div(table.max_tokens, tile_tokens);
  launch_for_problems(
      stream, "plain_matmul", shape_of(num_tiles * ceil_div(bounds.plain.max_rows, kPlainTile)),
      PlainMatmulArgs{table.problems, low_rank, tile_tokens, num_tiles}, table.num_problems);
}

LowRankRows launch_low_rank(Stream& stream, const MatmulTable& table) {
  const int cols = round_up(table.bounds.fragments.max_rank, kLowRankTile);
  if (cols == 0) return {};
  Arena& arena = stream.arena();
  const std::size_t count = product(table.num_scratch_rows, cols);
  const LowRankRows rows{nullptr, arena.allocate<std::uint16_t>(count),
                         arena.allocate<float>(table.num_scratch_rows), cols};
  const int num_slots = count_low_rank_slots(table);
  const int num_parts = ceil_div(table.bounds.cols, kLowRankPartCols);
  const Arena::Scope scope(arena);
  launch_for_problems(stream, "low_rank",
                      {{num_slots * (cols / kLowRankTile) * num_parts}, kLowRankThreads},
                      LowRankArgs{table.problems, rows, arena.allocate<float>(count * num_parts),
                                  stream.counters(), num_slots, num_parts},
                      table.num_problems, start_for(table), Stream::kNumCounters / num_slots);
  return rows;
}

// The most that `bytes_of` gives for the pipeline of any main loop that the table needs.
template <class BytesOf>
int most_for_any_loop(const MatmulTable& table, int tile_tokens, const BytesOf& bytes_of) {
  int most = 0;
  for (int bit = 0; bit <= kOwnLoopBit; ++bit) {
    if ((table.bounds.loops >> bit & 1) == 0) continue;
    most =
        std::max(most, bytes_of(bit == kOwnLoopBit
                                    ? pipeline_shape(Encoding::kInt4, kWholeChunkShift, tile_tokens)
                                    : pipeline_shape(static_cast<Encoding>(bit), 0, tile_tokens)));
  }
  return most;
}

int mma_shared_bytes(const MatmulTable& table, int tile_tokens) {
  return most_for_any_loop(table, tile_tokens, [](const PipelineShape& shape) {
    return shape.num_stages * shape.stage_bytes;
  });
}

// The narrowest token tile that covers max_tokens, or else the widest that fits in shared memory.
int choose_tile_tokens(const Stream& stream, const MatmulTable& table) {
  const unsigned wanted = std::clamp(stream.tuning.tile_tokens.value_or(table.max_tokens),
                                     kMinTileTokens, kMaxTileTokens);
  int tokens = static_cast<int>(std::bit_ceil(wanted));
  while (tokens > kMinTileTokens &&
         mma_shared_bytes(table, tokens) > stream.gpu().max_shared_bytes) {
    tokens /= 2;
  }
  return tokens;
}

// Split-K sends each part's output tile through global memory. With up to 32 tokens per tile it is
// used as soon as one SM would be idle, and with wider tiles if over a third of the SMs would be.
bool should_split_inputs(const Stream& stream, const MatmulTable& table, int tile_tokens) {
  const std::int64_t num_blocks = table.bounds.num_row_blocks * table.num_problems *
                                  ceil_div(table.max_tokens, tile_tokens) /
                                  table.bounds.num_weights;
  const int busy_thirds = tile_tokens <= 32 ? 3 : 2;
  return stream.tuning.split_k.value_or(3 * num_blocks <
                                        busy_thirds * stream.gpu().num_multiprocessors);
}

// Sets args.num_row_blocks and args.joined_starts. Returns the number of problems once joined.
int lay_out_row_blocks(const MatmulTable& table, MatmulArgs& args) {
  if (table.host_copy.empty() || table.num_problems > kMaxJoinedProblems) {
    args.num_row_blocks = ceil_div(table.bounds.fragments.max_rows, kBlockRows);
    return table.num_problems;
  }
  for (int i = 0; i < table.num_problems; ++i) {
    if (i > 0) args.joined_starts[i - 1] = args.num_row_blocks;
    args.num_row_blocks += ceil_div(table.host_copy[i].weight.rows, kBlockRows);
  }
  return 1;
}

// Describes x to the copy engine, in boxes of one swizzled panel.
TensorMap map_of(const HalfRows& x, int tile_tokens) {
  const std::array<cuuint64_t, 2> sizes{product(x.cols), product(x.rows)};
  const cuuint64_t row_bytes = product(x.cols, sizeof(*x.values));
  const std::array<cuuint32_t, 2> box{kPanelCols, static_cast<cuuint32_t>(tile_tokens)};
  const std::array<cuuint32_t, 2> steps{1, 1};
  CUtensorMap map{};
  check(driver().cuTensorMapEncodeTiled(
            &map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, sizes.size(),
            const_cast<std::uint16_t*>(x.values), sizes.data(), &row_bytes, box.data(),
            steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
            CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describing a tensor");
  return std::bit_cast<TensorMap>(map);
}

void launch_on_hopper(Stream& stream, const MatmulTable& table, const MatmulArgs& common,
                      int num_items, int tile_tokens) {
  constexpr int kReservedBytes = 1024;  // of shared memory, for each thread block
  const int blocks_each = hopper_blocks_per_multiprocessor(tile_tokens);
  const int num_blocks = std::min(num_items, blocks_each * stream.gpu().num_multiprocessors);
  const int budget_bytes = (stream.gpu().max_shared_bytes + kReservedBytes) / blocks_each -
                           kReservedBytes - kHopperHeaderBytes;
  HopperMatmulArgs args{.common = common, .num_items = num_items};
  const Device::Current current(stream.device());
  std::ranges::transform(table.half_inputs, args.inputs,
                         [&](const HalfRows& x) { return map_of(x, tile_tokens); });
  args.stage_bytes =
      most_for_any_loop(table, tile_tokens, std::mem_fn(&PipelineShape::stage_bytes));
  args.num_stages = std::min(budget_bytes / args.stage_bytes, kMaxHopperStages);
  stream.launch("matmul_wgmma_" + std::to_string(tile_tokens),
                {{num_blocks},
                 hopper_matmul_threads(tile_tokens),
                 kHopperHeaderBytes + args.num_stages * args.stage_bytes},
                args, start_for(table));
}

void launch_fragment_matmuls(Stream& stream, Path path, const MatmulTable& table) {
  const int tile_tokens = choose_tile_tokens(stream, table);
  const int num_tiles = ceil_div(table.max_tokens, tile_tokens);
  const int num_bands = ceil_div(num_tiles, kMaxBandTiles);
  MatmulArgs args{.problems = table.problems,
                  .low_rank = launch_low_rank(stream, table),
                  .num_bands = num_bands,
                  .band_tiles = ceil_div(num_tiles, num_bands),
                  .num_parts = 1};
  const int num_joined = lay_out_row_blocks(table, args);
  int num_items = num_joined * num_bands * args.num_row_blocks * args.band_tiles;
  if (table.bounds.max_parts > 1 &&
      product(num_items, table.bounds.max_parts, kMatmulWarps) <= Stream::kNumCounters &&
      should_split_inputs(stream, table, tile_tokens)) {
    args.num_parts = table.bounds.max_parts;
    num_items *= args.num_parts;
    args.counters = stream.counters();
    args.partial_sums = stream.arena().allocate<float>(product(num_items, tile_tokens, kBlockRows));
  }
  if (path == Path::kWgmma) return launch_on_hopper(stream, table, args, num_items, tile_tokens);
  stream.launch("matmul_mma_" + std::to_string(tile_tokens),
                {{num_items}, kMatmulThreads, mma_shared_bytes(table, tile_tokens)}, args);
}

}  // namespace

MatmulSegment segment_of(const LinearSegment& segment) {
  const auto entry_of = [&](const Vector* vector) {
    return vector == nullptr ? nullptr : values_of(vector) + segment.first_output;
  };
  MatmulSegment out{.begin = segment.begin,
                    .end = segment.end,
                    .gain = entry_of(segment.gain),
                    .bias = entry_of(segment.bias)};
  if (segment.lora_a == nullptr) return out;
  const WeightView& a = view_of(*segment.lora_a);
  const WeightView& b = view_of(*segment.lora_b);
  if (a.is_fragments || b.is_fragments || std::min(a.encoding, b.encoding) < Encoding::kScaledF16) {
    throw std::invalid_argument(
        "An adapter's A and B must be dense, and made with WeightUse::kAdapterA and kAdapterB.");
  }
  out.rank = a.rows;
  out.scale = segment.scale;
  out.lora_a = a.data;
  out.lora_b = b.data;
  out.a_encoding = a.encoding;
  out.b_encoding = b.encoding;
  return out;
}

void MatmulBounds::include(const WeightView& weight, int rank) {
  MatmulBounds one{.cols = weight.cols};
  (weight.is_fragments ? one.fragments : one.plain) = {weight.rows, rank};
  if (weight.is_fragments) {
    one.max_packed_cols = weight.packed_cols;
    one.max_parts = count_parts(weight.packed_cols);
    one.loops = 1U << (has_own_loop(weight.encoding, weight.slot_shift)
                           ? kOwnLoopBit
                           : static_cast<int>(weight.encoding));
    one.num_weights = 1;
    one.num_row_blocks = ceil_div(weight.rows, kBlockRows);
  }
  include(one);
}

void MatmulBounds::include(const MatmulBounds& other) {
  const auto widen = [](Layout& layout, const Layout& by) {
    layout = {std::max(layout.max_rows, by.max_rows), std::max(layout.max_rank, by.max_rank)};
  };
  cols = std::max(cols, other.cols);
  widen(plain, other.plain);
  widen(fragments, other.fragments);
  max_packed_cols = std::max(max_packed_cols, other.max_packed_cols);
  max_parts = std::max(max_parts, other.max_parts);
  loops |= other.loops;
  num_weights += other.num_weights;
  num_row_blocks += other.num_row_blocks;
}

void launch_matmuls(Stream& stream, Path path, const MatmulTable& table) {
  if (table.num_problems == 0 || table.max_tokens == 0) return;
  const Arena::Scope scope(stream.arena());
  if (table.bounds.fragments.max_rows > 0) launch_fragment_matmuls(stream, path, table);
  if (table.bounds.plain.max_rows > 0) launch_plain_matmuls(stream, table);
}

}  // namespace graft::cuda
