#include "backend/cpu/work_split.h"

#include <algorithm>

#include "backend/cpu/kernel_table.h"
#include "base/arithmetic.h"

namespace graft::cpu {
namespace {

// The kernels are fastest on multiples of these.
constexpr int kPanelsPerStep = 4;
constexpr int kTokensPerStep = 6;

constexpr int kMaxTilePanels = 32;
constexpr int kMinChunkTokens = 24;
constexpr int kTasksPerThread = 4;
// Splits that make each task less efficient are used only to reach this many tasks per thread.
constexpr int kMinTasksPerThread = 2;

// Splitting a run's keys among threads needs partial results for each span and token, so it is done
// only for decode and draft tokens. A sequence with more tokens in the step is split into shorter
// runs instead.
constexpr int kMaxSharedTokens = 8;
constexpr int kMinSharedSpans = 4;
constexpr int kMinRunTokens = 2;

int count_small_tiles(std::span<const MatmulSize> products, int max_tokens) {
  int count = 0;
  for (const MatmulSize& size : products) {
    count += ceil_div(size.num_tokens, max_tokens) * ceil_div(size.num_panels, kPanelsPerStep);
  }
  return count;
}

std::vector<Run> cut_runs(const AttentionOp& op, int max_tokens) {
  std::vector<Run> runs;
  for (const SequenceSpan& sequence : op.sequences) {
    const int step = sequence.num_tokens > kMaxSharedTokens ? max_tokens : kBlockSize;
    for (int done = 0; done < sequence.num_tokens; done += runs.back().num_tokens) {
      const int index = sequence.first_index + done;
      const int count = std::min(sequence.num_tokens - done, step - index % step);
      const int begin = op.visible_keys(sequence, index).begin;
      const int end = op.visible_keys(sequence, index + count - 1).end;
      runs.push_back({&sequence, sequence.first_row + done, index, count,
                      ceil_div(end, kSpanTokens) - begin / kSpanTokens});
    }
  }
  return runs;
}

std::size_t work_of(const Run& run, int num_spans) { return product(run.num_tokens, num_spans); }
std::size_t work_of(const Run& run) { return work_of(run, run.num_spans); }

}  // namespace

std::vector<Tile> split_matmuls(std::span<const MatmulSize> products, int num_threads) {
  int max_tokens = kMaxChunkTokens;
  while (max_tokens > kMinChunkTokens &&
         count_small_tiles(products, max_tokens) < kTasksPerThread * num_threads) {
    max_tokens = std::max(kMinChunkTokens, round_up(max_tokens / 2, kTokensPerStep));
  }
  const int num_small_tiles = count_small_tiles(products, max_tokens);
  const int most_steps = num_small_tiles / (kTasksPerThread * num_threads);

  std::vector<Tile> tiles;
  for (int index = 0; index < std::ssize(products); ++index) {
    const auto [num_tokens, num_panels] = products[index];
    const int chunk_tokens =
        round_up(ceil_div(num_tokens, ceil_div(num_tokens, max_tokens)), kTokensPerStep);
    const int most_panels = std::min(kMaxTilePanels, kMaxTileSums / (chunk_tokens * kPanelRows));
    const int tile_panels =
        num_small_tiles < kMinTasksPerThread * num_threads
            ? 1
            : std::clamp(most_steps, 1, most_panels / kPanelsPerStep) * kPanelsPerStep;
    for (int begin = 0; begin < num_tokens; begin += chunk_tokens) {
      for (int panel = 0; panel < num_panels; panel += tile_panels) {
        tiles.push_back({index, begin, std::min(num_tokens, begin + chunk_tokens), panel,
                         std::min(tile_panels, num_panels - panel)});
      }
    }
  }
  return tiles;
}

AttentionSplit split_attention(const AttentionOp& op, int num_kv_heads, int num_threads) {
  const auto tasks_per_head = [&](int per_thread) {
    return num_threads == 1 ? 1 : ceil_div(per_thread * num_threads, num_kv_heads);
  };
  const int wanted = tasks_per_head(kMinTasksPerThread);
  AttentionSplit split{cut_runs(op, kBlockSize)};
  for (int tokens = kBlockSize / 2; tokens >= kMinRunTokens && std::ssize(split.runs) < wanted;
       tokens /= 2) {
    split.runs = cut_runs(op, tokens);
  }

  std::size_t total_work = 0;
  for (const Run& run : split.runs) total_work += work_of(run);
  for (int index = 0; index < std::ssize(split.runs); ++index) {
    const Run& run = split.runs[index];
    const bool is_shareable =
        run.sequence->num_tokens <= kMaxSharedTokens && run.num_spans >= kMinSharedSpans;
    const auto fair =
        static_cast<int>(ceil_div(work_of(run) * tasks_per_head(kTasksPerThread), total_work));
    const int count = is_shareable ? std::min(fair, run.num_spans) : 1;
    for (int share = 0; share < count; ++share) {
      const int first = run.num_spans * share / count;
      split.shares.push_back({index, first, run.num_spans * (share + 1) / count - first});
    }
    if (count > 1) split.shared_runs.push_back(index);
  }
  std::ranges::sort(split.shares, std::greater<>(), [&](const RunShare& share) {
    return work_of(split.runs[share.run], share.num_spans);
  });
  return split;
}

}  // namespace graft::cpu
