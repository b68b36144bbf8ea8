// Runs every kernel on every set that this CPU has, and fails unless all give the same bits. It
// prints a digest for each kernel, which `./run` compares between x86 and Arm. The inputs are drawn
// one statement at a time, since the two evaluate a call's arguments in different orders.

#include <xxhash.h>

#include <cmath>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "backend/cpu/block_layout.h"
#include "backend/cpu/instruction_sets.h"
#include "backend/cpu/self_test.h"
#include "base/arithmetic.h"
#include "base/repeatable_math.h"

namespace graft::cpu {

namespace wide {
const KernelTable& kernels();
}
namespace wide_amx {
const KernelTable& kernels();
}

namespace {

// One kernel's run on one set.
struct Trial {
  // Uniform in [-bound, bound).
  std::vector<float> draw(std::size_t count, float bound = 1) {
    std::vector<float> values(count);
    for (float& value : values) value = (static_cast<float>(random() >> 40) * 0x1p-23F - 1) * bound;
    return values;
  }

  template <class T>
  void record(const std::vector<T>& values) {
    digest = XXH64(values.data(), values.size() * sizeof(T), digest);
  }

  const KernelTable& kernels;
  std::mt19937_64 random;
  std::uint64_t digest = 0;
};

// Tokens and panels: too few for a matrix unit, less than a tile, whole tiles, and tiles with a
// rest.
constexpr std::pair<int, int> kShapes[] = {{1, 5}, {3, 4}, {7, 1}, {9, 4}, {16, 9}, {37, 6}};
constexpr int kWidths[] = {1, 7, 16, 29, 100, 600};

void multiply(Trial& trial, Encoding encoding, int cols, int block_size = 0, int layout = 0) {
  for (const auto& [tokens, panels] : kShapes) {
    trial.record(run_sample(trial.kernels, {encoding, tokens, panels, cols, block_size, layout}));
  }
}

void int8_matmul(Trial& trial) {
  for (const Encoding encoding : {Encoding::kInt4, Encoding::kInt8, Encoding::kCodebook}) {
    for (const int block_size : {16, 32, 64, 128}) multiply(trial, encoding, 320, block_size);
    multiply(trial, encoding, 160, 32);
    multiply(trial, encoding, 208, 128);
  }
}

void block_matmul(Trial& trial) {
  for (int layout = 0; layout < kNumBlockLayouts; ++layout) {
    const int cols = kBlockLayouts[layout].record_runs == 1 ? 192 : 512;
    multiply(trial, Encoding::kBlocks, cols, kRunCols, layout);
  }
}

void int16_matmul(Trial& trial) {
  for (const int cols : {6, 300}) multiply(trial, Encoding::kInt16, cols);
}

void float_matmul(Trial& trial) {
  for (const Encoding encoding : {Encoding::kF32, Encoding::kF16, Encoding::kFp8, Encoding::kInt8,
                                  Encoding::kInt4, Encoding::kCodebook}) {
    multiply(trial, encoding, 272);
  }
  for (const int cols : {2, 64, 278}) multiply(trial, Encoding::kBf16, cols);
  for (int layout = 0; layout < kNumBlockLayouts; ++layout) {
    trial.record(run_sample(trial.kernels, {Encoding::kBlocks, 2, 1, 256, 0, layout}));
  }
}

// Values on both sides of the outliers' threshold, and so close that its last bit decides.
void outliers(Trial& trial) {
  for (int round = 0; round < 20; ++round) {
    std::vector<float> x = trial.draw(kSlabCols);
    const auto add_magnitude = [](double sum, float value) { return sum + std::abs(value); };
    x[0] = static_cast<float>(std::accumulate(x.begin() + 1, x.end(), 0.0, add_magnitude) / 15);
    Int8Slab slab{};
    trial.kernels.round_to_int8(x.data(), kSlabCols, kSlabCols, &slab, 1);
    trial.record(std::vector(slab.codes, slab.codes + kSlabCols));
  }
}

void conversions(Trial& trial) {
  constexpr int kCount = 2 * kMaxBlockSize;
  for (const float bound : {1e-39F, 1e-6F, 1.0F, 1e5F}) {
    std::vector<float> x = trial.draw(kCount, bound);
    std::vector<std::uint16_t> halves(kCount);
    std::vector<std::uint8_t> codes(kCount);
    trial.kernels.round_to_bf16(x.data(), kCount, halves.data());
    trial.kernels.round_weights(x.data(), 2, codes.data(), halves.data());
    trial.record(halves);
    trial.record(codes);
    trial.kernels.round_to_f16(x.data(), kCount, halves.data());
    trial.kernels.widen_f16(reinterpret_cast<const std::byte*>(halves.data()), kCount, x.data());
    trial.record(x);
  }
}

void norms(Trial& trial) {
  for (int round = 0; round < 8; ++round) {
    for (const int width : kWidths) {
      const std::vector<float> in = trial.draw(product(4, width));
      const auto row = [&](int index) { return &in[product(index, width)]; };
      std::vector<float> out(width);
      trial.kernels.rms_norm(row(0), row(1), 1e-5F, width, out.data());
      trial.record(out);
      trial.kernels.layer_norm({row(0), row(1), row(2), row(3), 1e-5F, width, out.data()});
      trial.record(out);
    }
  }
}

void activations(Trial& trial) {
  constexpr int kCount = 301;
  for (const Activation activation :
       {Activation::kSilu, Activation::kGelu, Activation::kGeluTanh, Activation::kSigmoid,
        Activation::kTanh, Activation::kQuickGelu, Activation::kReluSquared}) {
    for (const float bound : {1e-20F, 4.0F, 200.0F}) {
      std::vector<float> x = trial.draw(kCount, bound);
      trial.kernels.activate(activation, x.data(), trial.draw(kCount).data(), kCount);
      trial.record(x);
    }
  }
}

void softmax(Trial& trial) {
  for (const int width : kWidths) {
    std::vector<float> x = trial.draw(width, 5);
    const float best = trial.kernels.max(x.data(), width);
    trial.record(std::vector{trial.kernels.exp_sum(x.data(), width, best, 0.7F, x.data())});
    trial.record(x);
  }
  for (int positive = 0; positive < 32; ++positive) {
    std::vector zeros(32, -0.0F);
    zeros[positive] = 0.0F;
    trial.record(std::vector{trial.kernels.max(zeros.data(), 32)});
  }
}

void paged_attention(Trial& trial) {
  constexpr int kDim = 48;
  constexpr int kBlocks = 2 * kBandBlocks;
  constexpr int kTokens = 5;
  constexpr int kHeads = 3;
  constexpr std::int32_t kBegins[kTokens] = {70, 71, 72, 73, 74};
  constexpr std::int32_t kEnds[kTokens] = {290, 291, 292, 293, 294};
  std::vector<std::int32_t> block_table(kBlocks);
  std::iota(block_table.rbegin(), block_table.rend(), 0);
  for (const KvEncoding encoding :
       {KvEncoding::kF16, KvEncoding::kE4M3, KvEncoding::kE5M2, KvEncoding::kInt8}) {
    const std::size_t part = product(kDim, kKvBlockTokens, encoding == KvEncoding::kF16 ? 2 : 1);
    const std::size_t size = 2 * part + product(2, kKvBlockTokens, sizeof(float));
    const KvHeadLayout layout{encoding,          kDim, kDim, kDim, kDim, part, 2 * part, size,
                              size * kBandBlocks};
    std::vector<std::byte> cache(kBlocks * size);
    for (std::byte& byte : cache) byte = static_cast<std::byte>(trial.random() & 0xBF);  // finite
    for (std::size_t block = 0; block < cache.size(); block += size) {
      const float bound = encoding == KvEncoding::kInt8 ? 0.02F : 1.0F;
      std::memcpy(&cache[block + 2 * part], trial.draw(product(2, kKvBlockTokens), bound).data(),
                  size - 2 * part);
    }
    for (const float cap : {0.0F, 3.0F}) {
      const std::vector<float> q = trial.draw(product(kTokens, kHeads, kDim));
      const std::vector<float> sinks = trial.draw(product(kTokens, kHeads));
      std::vector<float> out(q.size());
      std::vector<float> scratch(product(kTokens, kHeads, 2 * kDim + 2));
      trial.kernels.attend({&layout, cache.data(), block_table.data(), q.data(), out.data(), kHeads,
                            kTokens, kHeads, kBegins, kEnds, 0.4F, cap, sinks.data(),
                            scratch.data(), nullptr, AttentionTask::Part::kWhole, 0, 3});
      trial.record(out);
    }
  }
}

void whole_attention(Trial& trial) {
  constexpr int kDim = 24;
  constexpr int kPaddedDim = 32;
  constexpr int kTokens = 90;
  constexpr int kBiasDistance = 9;
  for (const int reach : {kTokens, 20}) {
    const std::vector<float> qkv = trial.draw(product(3, kTokens, kDim));
    const std::vector<float> bias = trial.draw(2 * kBiasDistance + 1);
    std::vector<float> out(product(kTokens, kDim));
    alignas(kLineBytes) float scratch[(2 * kPaddedDim + kWholeSpanKeys) * kWholeBlockQueries];
    trial.kernels.attend_whole({qkv.data(), &qkv[out.size()], &qkv[2 * out.size()], out.data(),
                                kDim, kDim, kDim, kPaddedDim, 0, kTokens, kTokens, reach, 0.7F,
                                reach == kTokens ? nullptr : bias.data(), kBiasDistance, scratch});
    trial.record(out);
  }
}

// Each set lays a state out in its own way, so these start from zeros and record only the outputs.
void recurrences(Trial& trial) {
  constexpr int kTokens = 5;
  constexpr int kStateDim = 12;
  constexpr int kDim = 87;
  constexpr int kStride = 2 * kStateDim + kDim;
  const std::vector<float> in = trial.draw(product(kTokens, kStride));
  const std::vector<float> gates = trial.draw(product(kTokens, 2));
  const float* second = &in[kStateDim];
  const float* third = second + kStateDim;
  const std::vector<float> zeros(product(kStateDim, kDim));
  std::vector<float> state(zeros.size());
  std::vector<float> out(product(kTokens, kDim));
  const RecurrentKernels& kernels = trial.kernels.recurrent;
  kernels.delta_rule({kTokens, kStateDim, kDim, in.data(), second, third, kStride, gates.data(),
                      &gates[1], 2, zeros.data(), state.data(), out.data(), kDim});
  trial.record(out);
  kernels.selective_scan({kTokens, kStateDim, kDim, third, in.data(), second, kStride, gates.data(),
                          &gates[1], 2, 0.3F, zeros.data(), state.data(), out.data(), kDim});
  trial.record(out);
  const float* const inputs[] = {in.data(), second, third};
  const Activation silu = Activation::kSilu;
  kernels.convolve({kDim, 3, inputs, &in[kStride], kStride, &in[1], &silu, out.data()});
  trial.record(out);
}

// These belong to no set, but must agree between architectures too.
void elementary_functions(Trial& trial) {
  for (const float x : trial.draw(2000, 50)) {
    const auto [sin, cos] = repeatable::sin_cos(x * 1000);
    const double power = repeatable::exp(double{x});
    trial.record(std::vector<double>{sin, cos, power, repeatable::log1p(power)});
  }
}

constexpr std::pair<const char*, void (*)(Trial&)> kTrials[] = {
    {"int8_matmul", int8_matmul},
    {"block_matmul", block_matmul},
    {"int16_matmul", int16_matmul},
    {"float_matmul", float_matmul},
    {"outliers", outliers},
    {"conversions", conversions},
    {"norms", norms},
    {"activations", activations},
    {"softmax", softmax},
    {"paged_attention", paged_attention},
    {"whole_attention", whole_attention},
    {"recurrences", recurrences},
    {"elementary_functions", elementary_functions}};

bool all_agree(const std::vector<const KernelTable*>& sets) {
  bool agree = true;
  for (const auto& [name, run] : kTrials) {
    std::vector<unsigned long long> digests;
    for (const KernelTable* set : sets) {
      Trial trial{*set};
      run(trial);
      digests.push_back(trial.digest);
      if (digests.back() == digests.front()) continue;
      std::fprintf(stderr, "%s: %s differs from %s.\n", name, set->name, sets.front()->name);
      agree = false;
    }
    std::printf("digest of %s: %016llx\n", name, digests.front());
  }
  return agree;
}

}  // namespace
}  // namespace graft::cpu

int main() {
  using namespace graft::cpu;
  std::vector<const KernelTable*> sets = supported_kernels();
#ifndef GRAFT_NO_STAND_IN
  sets.insert(sets.end(), {&wide::kernels(), &wide_amx::kernels()});
#endif
  for (const KernelTable* set : sets) std::fprintf(stderr, "Running %s.\n", set->name);
  return all_agree(sets) ? 0 : 1;
}
