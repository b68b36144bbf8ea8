#include "backend/cpu/work_split.h"

#include <gtest/gtest.h>

#include <numeric>

#include "backend/cpu/kernel_table.h"
#include "support/random_weights.h"

namespace graft::cpu {
namespace {

constexpr int kManyThreads = 64;

// Thread utilization when each thread takes the next task as soon as it is free.
double use_of_threads(const std::vector<double>& costs) {
  std::vector<double> busy(kManyThreads);
  for (const double cost : costs) *std::ranges::min_element(busy) += cost;
  return std::accumulate(busy.begin(), busy.end(), 0.0) / kManyThreads / std::ranges::max(busy);
}

TEST(WorkSplitTest, TilesCoverEveryProductOnceAndFitTheirSums) {
  test::Random random(3);
  const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
  for (int trial = 0; trial < 100; ++trial) {
    const std::vector<MatmulSize> products = {{up_to(300), up_to(70)}, {up_to(9), up_to(200)}};
    std::vector<std::vector<int>> visits(products.size());
    for (std::size_t i = 0; i < products.size(); ++i) {
      visits[i].resize(product(products[i].num_tokens, products[i].num_panels));
    }
    for (const Tile& tile : split_matmuls(products, up_to(trial % 2 == 0 ? 4 : 100))) {
      ASSERT_LE(tile.end - tile.begin, kMaxChunkTokens);
      ASSERT_LE((tile.end - tile.begin) * tile.num_panels * kPanelRows, kMaxTileSums);
      for (int token = tile.begin; token < tile.end; ++token) {
        for (int panel = tile.first_panel; panel < tile.first_panel + tile.num_panels; ++panel) {
          ++visits[tile.product].at(token * products[tile.product].num_panels + panel);
        }
      }
    }
    for (const auto& each : visits) ASSERT_EQ(std::ranges::count(each, 1), std::ssize(each));
  }
}

TEST(WorkSplitTest, TheProductsOfSmallAndLargeModelsKeep64ThreadsBusy) {
  for (const int outputs : {2048, 3072, 4096, 8192, 14336, 128256}) {
    for (const int tokens : {1, 16, 60, 160, 256}) {
      std::vector<double> costs;
      for (const Tile& tile :
           split_matmuls({{MatmulSize{tokens, outputs / kPanelRows}}}, kManyThreads)) {
        costs.push_back((tile.end - tile.begin) * tile.num_panels);
      }
      EXPECT_GT(use_of_threads(costs), 0.8) << tokens << " tokens, " << outputs << " outputs";
    }
  }
}

TEST(WorkSplitTest, AttentionKeeps64ThreadsBusyWithFewHeadsAndOneLongSequence) {
  const auto span = [](int num_tokens, int depth) { return SequenceSpan{0, num_tokens, depth}; };
  std::vector<SequenceSpan> one_deep(16, span(1, 200));
  one_deep.push_back(span(1, 32000));
  const std::vector<std::vector<SequenceSpan>> steps = {
      {span(1, 32000)}, {span(5, 32000)}, {span(256, 8000)}, one_deep};
  for (const int num_kv_heads : {1, 2, 8}) {
    for (const std::vector<SequenceSpan>& sequences : steps) {
      const AttentionSplit split =
          split_attention({.sequences = sequences}, num_kv_heads, kManyThreads);
      std::vector<double> costs;
      for (int head = 0; head < num_kv_heads; ++head) {
        for (const RunShare& share : split.shares) {
          costs.push_back(split.runs[share.run].num_tokens * share.num_spans);
        }
      }
      EXPECT_GT(use_of_threads(costs), 0.75)
          << num_kv_heads << " heads, " << sequences.size() << " sequences, the first of "
          << sequences[0].num_tokens << " tokens";
    }
  }
}

}  // namespace
}  // namespace graft::cpu
