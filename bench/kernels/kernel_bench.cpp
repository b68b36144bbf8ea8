// The tuned backend's ops at the shapes of a 1B model, on every core, with weights that do not fit
// the caches. GRAFT_ISA chooses the instruction set.

#include <benchmark/benchmark.h>

#include <numeric>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/instruction_sets.h"
#include "base/process_limits.h"
#include "support/random_weights.h"

namespace graft::test {
namespace {

constexpr std::size_t kColdBytes = std::size_t{192} << 20;

struct Bench {
  Tensor random_tensor(int rows, int cols) {
    const Tensor tensor = backend->allocate(rows, cols);
    std::ranges::copy(random_floats(product(rows, cols), random), tensor.data);
    return tensor;
  }

  ThreadPool pool{probe_process_limits().num_compute_threads()};
  std::unique_ptr<Backend> backend = make_cpu_backend(pool, cpu::choose_kernels(""), true);
  Random random;
};

void report(benchmark::State& state, std::size_t multiply_adds, std::size_t bytes) {
  constexpr auto kRate = benchmark::Counter::kIsIterationInvariantRate;
  state.counters["MAC"] = {static_cast<double>(multiply_adds), kRate};
  state.counters["bytes"] = {static_cast<double>(bytes), kRate};
}

constexpr int kRows = 8192;
constexpr int kCols = 2048;

// Arguments: tokens, and adapters of rank 16 that share them.
void multiply(benchmark::State& state, const CanonicalWeight& base) {
  const auto tokens = static_cast<int>(state.range(0));
  const auto num_adapters = static_cast<int>(state.range(1));
  Bench bench;
  const CanonicalWeight a = random_dense(Form::kBf16, 16, kCols, bench.random);
  const CanonicalWeight b = random_dense(Form::kBf16, kRows, 16, bench.random);
  const Tensor x = bench.random_tensor(tokens, kCols);
  const Tensor out = bench.backend->allocate(tokens, kRows);

  std::vector<std::unique_ptr<Weight>> weights;
  const auto make = [&](const CanonicalWeight& weight, WeightUse use) {
    return weights.emplace_back(bench.backend->make_weight(weight, use)).get();
  };
  std::vector<LinearOp> ops;
  while (ops.empty() || ops.size() * ops.front().weight->size_bytes() < kColdBytes) {
    LinearOp& op = ops.emplace_back(LinearOp{make(base, WeightUse::kLayer), out});
    for (int i = 0; i < num_adapters; ++i) {
      op.segments.push_back({tokens * i / num_adapters, tokens * (i + 1) / num_adapters,
                             make(a, WeightUse::kAdapterA), make(b, WeightUse::kAdapterB), 1.0F});
    }
    if (num_adapters == 0) op.segments.push_back({0, tokens});
  }
  for (std::size_t i = 0; state.KeepRunning(); ++i) {
    bench.backend->linear(x, std::span(ops).subspan(i % ops.size(), 1));
  }
  report(state, product(tokens, kRows, kCols), ops.front().weight->size_bytes());
}

void linear(benchmark::State& state, Form form, int group_size) {
  Random random;
  multiply(state, random_weight(form, kRows, kCols, {group_size}, random));
}

void fp4(benchmark::State& state) {
  Random random;
  multiply(state, random_bitsandbytes_fp4(kRows, kCols, random));
}

void blocks(benchmark::State& state, BlockType type) {
  Random random;
  multiply(state, random_blocks(scheme_of(type), kRows, kCols, random));
}

// Arguments: new tokens, and tokens before them.
void attention(benchmark::State& state, KvType type) {
  constexpr int kHeads = 32;
  const KvLayout layout{8, 64, type};
  const auto tokens = static_cast<int>(state.range(0));
  const auto depth = static_cast<int>(state.range(1));
  Bench bench;
  std::vector<BlockId> table(ceil_div(depth + tokens, kBlockSize));
  std::iota(table.begin(), table.end(), 0);
  const Tensor q = bench.random_tensor(tokens, kHeads * layout.head_dim);
  const Tensor kv = bench.random_tensor(tokens, layout.num_kv_heads * layout.head_dim);
  const Tensor out = bench.backend->allocate(tokens, q.cols);
  const auto attend = [&](KvStore& store, int first_index, std::optional<int> window) {
    const std::array sequences = {SequenceSpan{0, tokens, first_index, table}};
    bench.backend->attention({q, kv, kv, out, sequences, 0.125F, {window}}, store);
  };

  std::vector<std::unique_ptr<KvStore>> layers;
  for (int layer = 0; layer < 16; ++layer) {
    layers.push_back(bench.backend->make_kv_store(layout, static_cast<int>(table.size())));
    for (int index = 0; index < depth; index += tokens) attend(*layers.back(), index, 1);
  }
  for (std::size_t i = 0; state.KeepRunning(); ++i) attend(*layers[i % layers.size()], depth, {});
  report(state, product(2, tokens, depth + (tokens + 1) / 2, q.cols), layers.front()->size_bytes());
}

void by_tokens(benchmark::internal::Benchmark* benchmark) {
  benchmark->UseRealTime()->Args({1, 0})->Args({16, 0})->Args({512, 0});
}

void by_depth(benchmark::internal::Benchmark* benchmark) {
  benchmark->UseRealTime()->Args({1, 4096})->Args({512, 0})->Args({512, 3584});
}

BENCHMARK_CAPTURE(linear, int4, Form::kInt4, 128)
    ->Apply(by_tokens)
    ->Args({4, 0})
    ->Args({16, 8})
    ->Args({512, 4});
BENCHMARK_CAPTURE(linear, int4_g32, Form::kInt4Symmetric, 32)->Apply(by_tokens);
BENCHMARK_CAPTURE(linear, int8, Form::kInt8, 128)->Apply(by_tokens);
BENCHMARK_CAPTURE(linear, nf4, Form::kCodebook, 64)->Apply(by_tokens);
BENCHMARK(fp4)->Apply(by_tokens);
BENCHMARK_CAPTURE(linear, mxfp4, Form::kE2M1, 32)->Apply(by_tokens);
BENCHMARK_CAPTURE(linear, nvfp4, Form::kE2M1, 16)->Apply(by_tokens);
BENCHMARK_CAPTURE(linear, fp8, Form::kFp8, 128)->Apply(by_tokens);
BENCHMARK_CAPTURE(linear, bf16, Form::kBf16, 0)->Apply(by_tokens);
BENCHMARK_CAPTURE(linear, f16, Form::kF16, 0)->Apply(by_tokens);
BENCHMARK_CAPTURE(blocks, q4_0, BlockType::kQ40)->Apply(by_tokens);
BENCHMARK_CAPTURE(blocks, q5_0, BlockType::kQ50)->Apply(by_tokens);
BENCHMARK_CAPTURE(blocks, q8_0, BlockType::kQ80)->Apply(by_tokens);
BENCHMARK_CAPTURE(blocks, q2_k, BlockType::kQ2K)->Apply(by_tokens);
BENCHMARK_CAPTURE(blocks, q3_k, BlockType::kQ3K)->Apply(by_tokens);
BENCHMARK_CAPTURE(blocks, q4_k, BlockType::kQ4K)->Apply(by_tokens);
BENCHMARK_CAPTURE(blocks, q5_k, BlockType::kQ5K)->Apply(by_tokens);
BENCHMARK_CAPTURE(blocks, q6_k, BlockType::kQ6K)->Apply(by_tokens);
BENCHMARK_CAPTURE(blocks, iq4_xs, BlockType::kIq4Xs)->Apply(by_tokens);
BENCHMARK_CAPTURE(attention, f16, KvType::kAuto)->Apply(by_depth);
BENCHMARK_CAPTURE(attention, fp8, KvType::kFp8E4M3)->Apply(by_depth);

}  // namespace
}  // namespace graft::test
