// Times every variant of the 4-bit matmul on Llama-3.1-8B's shapes. The time includes rounding x.

#include <fmt/format.h>

#include <chrono>
#include <cstring>

#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/kernels/fragments.h"
#include "support/random_weights.h"

namespace graft {
namespace {

struct Sizes {
  std::vector<std::pair<int, int>> shapes;  // outputs and inputs
  std::vector<int> tokens;
  int num_copies = 0;  // of each weight, so that a product does not find it in the L2 cache
};

// The best of a few replays of a graph that multiplies by each weight.
double microseconds(cuda::CudaBackend& gpu, Tensor x, Tensor out,
                    const std::vector<std::unique_ptr<Weight>>& weights) {
  using Clock = std::chrono::steady_clock;
  auto best = Clock::duration::max();
  for (int round = 0; round < 4; ++round) {
    for (const auto& weight : weights) {
      gpu.linear(x, std::vector<LinearOp>{{weight.get(), out, {{0, x.rows}}}});
    }
    const auto done = gpu.read_later({out.data, 1, 1});
    const auto start = Clock::now();
    done();
    best = std::min(best, Clock::now() - start);
  }
  return std::chrono::duration<double, std::micro>(best).count() / std::ssize(weights);
}

void time_path(cuda::Path path, const Sizes& sizes) {
  const auto device = std::make_shared<cuda::Device>(0);
  if (path == cuda::Path::kWgmma && device->gpu().architecture != 90) return;
  cuda::CudaBackend gpu(device, path);
  test::Random random(1);
  for (const auto& [outputs, inputs] : sizes.shapes) {
    const auto canonical = test::random_weight(test::Form::kInt4, outputs, inputs, {}, random);
    std::vector<std::unique_ptr<Weight>> weights(sizes.num_copies);
    for (auto& weight : weights) weight = gpu.make_weight(canonical, WeightUse::kLayer);
    for (const int tokens : sizes.tokens) {
      const Arena::Scope scope(gpu.arena());
      const Tensor x = gpu.allocate(tokens, inputs);
      const Tensor out = gpu.allocate(tokens, outputs);
      gpu.write(test::random_floats(product(tokens, inputs), random), x);
      gpu.stream().tuning = {};
      fmt::print("{}, {} x {}, {} tokens: {:.1f} us as chosen", cuda::name_of(path), outputs,
                 inputs, tokens, microseconds(gpu, x, out, weights));
      for (int tile = cuda::kMinTileTokens; tile <= cuda::kMaxTileTokens; tile *= 2) {
        gpu.stream().tuning = {.tile_tokens = tile, .split_k = false};
        const double whole = microseconds(gpu, x, out, weights);
        gpu.stream().tuning.split_k = true;
        fmt::print("; tiles of {}: {:.1f}, split {:.1f}", tile, whole,
                   microseconds(gpu, x, out, weights));
      }
      fmt::print("\n");
      std::fflush(stdout);
    }
  }
}

}  // namespace
}  // namespace graft

int main(int argc, char** argv) {
  using namespace graft;
  const Sizes toy{{{32, 256}}, {1, 9}, 1};
  const Sizes real{{{6144, 4096}, {4096, 4096}, {28'672, 4096}, {4096, 14'336}},
                   {1, 8, 16, 32, 64, 256, 2048},
                   16};
  const bool is_toy = argc > 1 && std::strcmp(argv[1], "--toy") == 0;
  for (const auto path : {cuda::Path::kMma, cuda::Path::kWgmma})
    time_path(path, is_toy ? toy : real);
}
