// Times the 4-bit matmul on Llama-3.1-8B's shapes, in microseconds.

#include <fmt/format.h>

#include <chrono>
#include <cstring>

#include "backend/cuda/kernels/fragments.h"
#include "backend/cuda/matmul.h"
#include "support/random_weights.h"

namespace graft::cuda {
namespace {

struct Sizes {
  std::vector<std::pair<int, int>> shapes;  // outputs and inputs
  std::vector<int> tokens;
  int num_copies = 0;  // of each weight, so that a product does not find it in the L2 cache
  int num_passes = 0;  // over the copies, in one graph
};

class Timer {
 public:
  Timer(CudaBackend& gpu, const PackedWeight& packed, const Sizes& sizes)
      : gpu_(gpu), sizes_(sizes) {
    test::Random random(2);
    values_ = test::random_floats(product(kMaxTileTokens, packed.shape().cols), random);
    for (int i = 0; i < sizes.num_copies; ++i) {
      weights_.push_back(std::make_unique<DeviceWeight>(gpu.device(), packed));
    }
  }

  void print_row(std::string_view title, bool rounds_each_time) {
    const Weight& any = *weights_.front();
    fmt::print("{:>5} x {:<5} {:<28}", any.rows(), any.cols(), title);
    for (const int tokens : sizes_.tokens) {
      const Arena::Scope scope(gpu_.arena());
      const Tensor x = gpu_.allocate(tokens, any.cols());
      const Tensor out = gpu_.allocate(tokens, any.rows());
      for (int row = 0; row < tokens; row += kMaxTileTokens) {
        const Tensor rows = x.slice(row, std::min(row + kMaxTileTokens, tokens));
        gpu_.write(std::span(values_).first(product(rows.rows, rows.cols)), rows);
      }
      const HalfRows halves = round_rows(gpu_.stream(), x, any.cols(), nullptr);
      gpu_.submit();
      fmt::print(" {:7.1f}", microseconds(out, [&](const Weight& weight) {
                   if (!rounds_each_time) return multiply(weight, halves, out);
                   gpu_.linear(x, std::vector<LinearOp>{{&weight, out, {{0, tokens}}}});
                 }));
    }
    fmt::print("\n");
    std::fflush(stdout);
  }

 private:
  void multiply(const Weight& weight, const HalfRows& x, Tensor out) {
    Stream& stream = gpu_.stream();
    const std::array problems{
        MatmulProblem{.weight = view_of(weight),
                      .half_x = x.values,
                      .half_scales = x.scales,
                      .out = out.data,
                      .segments = stream.put(std::array{MatmulSegment{0, x.rows}}),
                      .num_segments = 1,
                      .num_tokens = x.rows,
                      .half_cols = x.cols}};
    MatmulTable table{.problems = stream.put(problems),
                      .num_problems = 1,
                      .max_tokens = x.rows,
                      .half_inputs = {&x, 1},
                      .host_copy = problems};
    table.bounds.include(view_of(weight), 0);
    launch_matmuls(stream, gpu_.path(), table);
  }

  // The best of a few replays of a graph that multiplies by each weight.
  template <class Multiply>
  double microseconds(Tensor out, const Multiply& multiply_by) {
    using Clock = std::chrono::steady_clock;
    const int count = sizes_.num_copies * (out.rows > kMaxTileTokens ? 1 : sizes_.num_passes);
    auto best = Clock::duration::max();
    for (int round = 0; round < 5; ++round) {
      for (int i = 0; i < count; ++i) multiply_by(*weights_[i % sizes_.num_copies]);
      const auto done = gpu_.read_later({out.data, 1, 1});
      const auto start = Clock::now();
      done();
      best = std::min(best, Clock::now() - start);
    }
    return std::chrono::duration<double, std::micro>(best).count() / count;
  }

  CudaBackend& gpu_;
  const Sizes& sizes_;
  std::vector<std::unique_ptr<Weight>> weights_;
  std::vector<float> values_;  // for one tile of x
};

void time_shape(const PackedWeight& packed, Path path, const Sizes& sizes) {
  const auto device = std::make_shared<Device>(0);
  if (path == Path::kWgmma && device->gpu().architecture != 90) return;
  CudaBackend gpu(device, path);
  Timer timer(gpu, packed, sizes);
  const auto print_row = [&](std::string_view variant, const Tuning& tuning, bool rounds) {
    gpu.stream().tuning = tuning;
    timer.print_row(fmt::format("{}{}", name_of(path), variant), rounds);
  };
  print_row("", {}, false);
  print_row(", rounding x too", {}, true);
  if (path == Path::kWgmma) print_row(", with no overlap", {.overlaps = false}, false);
  for (const bool splits : {false, true}) {
    print_row(splits ? ", always split" : ", never split", {.split_k = splits}, false);
  }
  for (int tile = 32; tile < kMaxTileTokens; tile *= 2) {
    print_row(fmt::format(", tiles of {}", tile), {.tile_tokens = tile}, false);
  }
}

}  // namespace
}  // namespace graft::cuda

int main(int argc, char** argv) {
  using namespace graft;
  const cuda::Sizes toy{{{32, 256}}, {1, 9}, 1, 1};
  const cuda::Sizes real{{{6144, 4096}, {4096, 4096}, {28'672, 4096}, {4096, 14'336}},
                         {1, 8, 16, 32, 64, 256, 2048},
                         16,
                         16};
  const cuda::Sizes& sizes = argc > 1 && std::strcmp(argv[1], "--toy") == 0 ? toy : real;
  fmt::print("{:<42}", "Tokens");
  for (const int tokens : sizes.tokens) fmt::print(" {:7}", tokens);
  fmt::print("\n");
  test::Random random(1);
  for (const auto& [outputs, inputs] : sizes.shapes) {
    const auto packed =
        cuda::pack_fragments(test::random_weight(test::Form::kInt4, outputs, inputs, {}, random));
    for (const auto path : {cuda::Path::kMma, cuda::Path::kWgmma}) {
      cuda::time_shape(packed.value(), path, sizes);
    }
  }
}
