#include "attention_problem.h"
#include "backend/cuda/attention_plan.h"
#include "work_counts.h"

// How attention uses the GPU: its launches, its scratch memory, and its accesses to memory.

namespace graft::test {
namespace {

// The tensors of a layer for a problem's first rows.
struct Layer {
  Layer(Backend& on, const AttentionProblem& of, int rows)
      : backend(on),
        problem(of),
        q(on, rows, of.q_cols(), std::span(of.q).first(product(rows, of.q_cols()))),
        k(on, rows, of.kv_cols(), std::span(of.k).first(product(rows, of.kv_cols()))),
        v(on, rows, of.kv_cols(), std::span(of.v).first(product(rows, of.kv_cols()))),
        angles(on, rows, 8, std::span(of.v).last(product(rows, 8))),
        out(on, rows, of.out_cols()),
        store(of.make_store(on)) {}

  void rotate() const {
    backend.rotate(q.tensor(), {problem.heads.head_dim}, angles.tensor());
    backend.rotate(k.tensor(), {problem.heads.head_dim}, angles.tensor());
  }

  void attend(const std::vector<SequenceSpan>& spans, const Operand& values) const {
    backend.attention({q.tensor(), k.tensor(), values.tensor(), out.tensor(), spans, problem.scale},
                      *store);
  }

  void store_all() const {
    problem.step(backend, *store, {problem.span(0, problem.num_tokens)}, AttentionProblem::kStores);
  }

  [[nodiscard]] std::vector<float> read() const {
    std::vector<float> all;
    for (const Operand* tensor : {&q, &k, &out}) {
      const auto values = tensor->read();
      all.insert(all.end(), values.begin(), values.end());
    }
    return all;
  }

  Backend& backend;
  const AttentionProblem& problem;
  Operand q, k, v, angles, out;
  std::unique_ptr<KvStore> store;
};

using AttentionLaunchesTest = CudaTest;

TEST_P(AttentionLaunchesTest, FusingChangesNoBitEvenIfTheValuesAreRotatedToo) {
  for (const KvType type : {KvType::kAuto, KvType::kInt8}) {
    const AttentionProblem problem({3, 3, 40, {}, type}, 9, random_);
    for (const auto values : {&Layer::v, &Layer::k, &Layer::q}) {
      const auto run = [&](bool fuses) {
        tuning().fuses = fuses;
        const Layer layer(*gpu_, problem, 9);
        layer.rotate();
        layer.attend({problem.span(0, 9)}, layer.*values);
        return layer.read();
      };
      EXPECT_TRUE(same_bits(run(true), run(false)));
    }
  }
}

TEST_P(AttentionLaunchesTest, ATemporaryCacheMayTakeTheMemoryOfTheAngles) {
  const AttentionProblem problem({1, 1, 8}, 64, random_);
  const auto run = [&](bool fuses) {
    tuning().fuses = fuses;
    const Layer layer(*gpu_, problem, 64);
    {
      const Arena::Scope scope(gpu_->arena());
      const Tensor angles = gpu_->allocate(64, 8);
      gpu_->write(problem.v, angles);
      gpu_->rotate(layer.k.tensor(), {8}, angles);
    }
    const std::vector<TokenRange> groups = {{0, 64}};
    gpu_->whole_attention(
        {layer.q.tensor(), layer.k.tensor(), layer.v.tensor(), layer.out.tensor(), 8, groups});
    return layer.read();
  };
  EXPECT_TRUE(same_bits(run(true), run(false)));
}

TEST_P(AttentionLaunchesTest, DecodingStepsRecurAsTheirSequencesGrow) {
  const AttentionProblem problem({2, 1, 16}, 1540, random_);
  const auto run = [&](bool uses_graphs) {
    tuning().uses_graphs = uses_graphs;
    const Layer layer(*gpu_, problem, 2);
    layer.store_all();
    std::vector<float> results;
    // During these steps the first sequence enters a new KV block, and the second a new key span.
    for (int step = 0; step < 4; ++step) {
      layer.rotate();
      layer.attend({{0, 1, 14 + step, problem.blocks}, {1, 1, 1534 + step, problem.blocks}},
                   layer.v);
      const auto out = layer.out.read();
      results.insert(results.end(), out.begin(), out.end());
    }
    return results;
  };
  const auto direct = run(false);
  EXPECT_TRUE(same_bits(run(true), direct));
  // With the new span, the tensor-core kernel's four tasks become five, and its grid doubles.
  EXPECT_EQ(gpu_->stream().num_replays(), GetParam() == cuda::Path::kPlain ? 3 : 2);
}

TEST_P(AttentionLaunchesTest, LayersShareATableOnlyIfTheirSequencesAreEqual) {
  const AttentionProblem problem({2, 1, 16}, 40, random_);
  const auto run = [&](bool submits) {
    const Layer first(*gpu_, problem, 1);
    const Layer second(*gpu_, problem, 1);
    first.store_all();
    second.store_all();
    std::vector<BlockId> blocks = problem.blocks;
    const std::vector<SequenceSpan> spans = {{0, 1, 39, blocks}};
    first.attend(spans, first.v);
    if (submits) gpu_->submit();
    blocks[0] = blocks[1];
    second.attend(spans, second.v);
    EXPECT_FALSE(same_bits(first.out.read(), second.out.read()));
    return second.out.read();
  };
  EXPECT_TRUE(same_bits(run(false), run(true)));
}

TEST_P(AttentionLaunchesTest, ALayerTakesTwoLaunchesAndUploadsNothingOfItsOwn) {
  if (!is_simulated()) GTEST_SKIP() << "only the simulator counts";
  const AttentionProblem problem({4, 2, 16}, 600, random_);
  const Layer layer(*gpu_, problem, 1);
  layer.store_all();
  tuning().uses_graphs = false;
  const auto count = [&](int num_layers) {
    return count_work(*gpu_, [&] {
      for (int i = 0; i < num_layers; ++i) {
        layer.rotate();
        layer.attend({problem.span(599, 600)}, layer.v);
      }
    });
  };
  const auto one = count(1);
  const auto three = count(3);
  EXPECT_EQ(three["launches"], 6);
  EXPECT_EQ(three["allocations"], 0);
  EXPECT_EQ(three["uploaded_bytes"], one["uploaded_bytes"]);
}

GRAFT_ON_PATHS(AttentionLaunchesTest, cuda::Path::kPlain, cuda::Path::kMma);

using TiledAttentionTest = CudaTest;

TEST_P(TiledAttentionTest, NoAccessHasABankConflictAndCopiesUseWholeSectors) {
  if (!is_simulated()) GTEST_SKIP() << "only the simulator counts";
  for (const int head_dim : {32, 64, 96, 128, 256, 512, 576}) {
    for (const KvType type : {KvType::kAuto, KvType::kFp8E4M3}) {
      const int latent_dim = head_dim > 512 ? 512 : 0;
      const AttentionProblem problem({4, 1, head_dim, {}, type, latent_dim}, 128, random_);
      const Layer layer(*gpu_, problem, 8);
      layer.store_all();
      const auto report =
          count_work(*gpu_, [&] { layer.attend({problem.span(120, 128)}, layer.v); });
      const auto& kernel = report["kernels"].at("attend_" + std::to_string(head_dim));
      EXPECT_EQ(kernel["bank_conflicts"], 0) << problem.heads;
      std::size_t sector_bytes = 0;
      for (const auto& line : kernel["lines"]) {
        if (!line["opcode"].get<std::string>().starts_with("cp.async")) continue;
        sector_bytes += 32 * line["load_sectors"].get<std::size_t>();
      }
      // The cache is read once. A warp loads only half a sector of a page's scales, so the scales
      // are counted twice.
      const std::size_t scale_bytes =
          type == KvType::kAuto ? 0 : product(latent_dim > 0 ? 1 : 2, 128, sizeof(float));
      EXPECT_EQ(sector_bytes, layer.store->size_bytes() + scale_bytes) << problem.heads;
    }
  }
}

TEST_P(TiledAttentionTest, AFirstPartOfSeveralSpansChangesNoBit) {
  // The short sequences raise the limit per thread block to two spans. The long sequence has four.
  const AttentionProblem problem({8, 1, 8}, 1600, random_);
  std::vector<SequenceSpan> spans(8 * gpu_->stream().gpu().num_multiprocessors, problem.span(0, 1));
  spans[0] = problem.span(1599, 1600);
  const auto num_rows = static_cast<int>(spans.size());
  for (int row = 0; row < num_rows; ++row) spans[row].first_row = row;
  const cuda::AttentionPlan plan =
      cuda::plan_attention(*gpu_, {.q = {nullptr, num_rows, problem.q_cols()}, .sequences = spans},
                           {nullptr, cuda::CacheEncoding::kF16, 1, 8}, 64);
  ASSERT_EQ(plan.num_partial_floats, product(3, 8, cuda::partial_floats(8)));

  const auto store = problem.make_store(*gpu_);
  problem.step(*gpu_, *store, {problem.span(0, 1600)}, AttentionProblem::kStores);
  const auto batch = problem.step(*gpu_, *store, spans, AttentionProblem::kAttends);
  tuning().split_kv = false;
  EXPECT_TRUE(same_bits(problem.rows(batch, 0, 1),
                        problem.step(*gpu_, *store, {spans[0]}, AttentionProblem::kAttends)));
}

TEST_P(TiledAttentionTest, ScratchIsBoundedAndLongSequencesDecodeOnTheWholeGpu) {
  constexpr int kLength = 100'000;
  const std::vector<BlockId> blocks(kLength / kBlockSize);
  const cuda::CacheView cache{nullptr, cuda::CacheEncoding::kF16, 8, 128};
  for (const auto& [num_sequences, num_tokens] :
       {std::pair(1, 1), {1, 5}, {12, 1}, {128, 1}, {1, 256}, {1, 2048}}) {
    std::vector<SequenceSpan> spans;
    spans.reserve(num_sequences);
    for (int i = 0; i < num_sequences; ++i) {
      spans.push_back({i * num_tokens, num_tokens, kLength - num_tokens, blocks});
    }
    const AttentionOp op{.q = {nullptr, num_sequences * num_tokens, 32 * 128}, .sequences = spans};
    const cuda::AttentionPlan plan = cuda::plan_attention(*gpu_, op, cache, 64);
    EXPECT_LE(plan.num_partial_floats * sizeof(float), cuda::kMaxPartialBytes);
    // A prefill has so many rows that the scratch limit on partial results allows little split-KV.
    if (num_tokens > 8) continue;
    // At least half of the tasks have rows.
    EXPECT_GE(plan.num_tasks / 2 * cache.num_heads, gpu_->stream().gpu().num_multiprocessors)
        << num_sequences << " sequences of " << num_tokens;
  }
}

TEST_P(TiledAttentionTest, TheLargestImageNeedsOnlyAnFp16CopyOfItsKeysAndValues) {
  constexpr int kPatches = 65'536;
  const std::vector<TokenRange> groups = {{0, kPatches}};
  const auto reserve = [&](bool attends) {
    return gpu_->reserve_arena([&] {
      const Arena::Scope scope(gpu_->arena());
      const Tensor x = gpu_->allocate(kPatches, 72);
      const Tensor out = gpu_->allocate(kPatches, 72);
      if (attends) gpu_->whole_attention({x, x, x, out, 72, groups});
    });
  };
  const std::size_t without = reserve(false);
  EXPECT_EQ(reserve(true) - without, product(kPatches, 72, 2, sizeof(std::uint16_t)));
}

GRAFT_ON_PATHS(TiledAttentionTest, cuda::Path::kMma);

}  // namespace
}  // namespace graft::test
