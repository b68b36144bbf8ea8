// What the simulator can say of the matmul's speed: launches, instructions and memory traffic.

#include <fmt/format.h>

#include <cstdlib>
#include <nlohmann/json.hpp>

#include "linear_support.h"
#include "work_counts.h"

namespace graft::test {
namespace {

using cuda::Path;
using nlohmann::json;

class LinearCosts : public CudaTest {
 protected:
  void SetUp() override {
    if (!is_simulated()) GTEST_SKIP() << "only the simulator counts";
    CudaTest::SetUp();
  }

  // The simulator's report on one call of linear(), with an op for each layer.
  json profile(std::span<const Layer> layers, int num_tokens) {
    const int cols = layers[0].weight().cols();
    const Operand x(*gpu_, num_tokens, cols, random_floats(product(num_tokens, cols), random_));
    std::vector<Operand> outs;
    std::vector<LinearOp> ops;
    for (const Layer& layer : layers) {
      ops.push_back(
          layer.op(0, outs.emplace_back(*gpu_, num_tokens, layer.weight().rows()).tensor()));
    }
    return count_work(*gpu_, [&] { gpu_->linear(x.tensor(), ops); }).at("kernels");
  }

  json main_loop(Form form, int group_size, int num_tokens) {
    return main_loop(random_weight(form, 128, 1024, {group_size}, random_), num_tokens);
  }

  json main_loop(const CanonicalWeight& weight, int num_tokens) {
    const Layer layer(*gpu_, weight, {{0, num_tokens}});
    tuning().split_k = false;
    const std::string name = fmt::format("matmul_{}_{}", cuda::name_of(GetParam()), num_tokens);
    return profile({&layer, 1}, num_tokens).at(name).at("main_loop");
  }

  // On Hopper other warps fill the stages, with bulk copies.
  static bool main_loop_copies() { return GetParam() == Path::kMma; }

  // q, k and v of different forms, with an adapter for each token.
  std::vector<Layer> projections(int num_adapters, bool has_column_order) {
    constexpr int kCols = 320;
    std::vector<Layer> layers;
    for (const Form form : {Form::kInt4, Form::kInt4, Form::kInt8}) {
      Random same_order(1);
      auto base = random_weight(form, 24, kCols, {64}, random_);
      std::get<AffineIntForm>(base.form).scales =
          random_scales(24, kCols, {64, has_column_order}, same_order);
      std::vector<SegmentSpec> segments;
      segments.reserve(num_adapters);
      for (int t = 0; t < num_adapters; ++t) {
        segments.push_back(random_adapter(t, t + 1, base, Form::kBf16, 4 + 3 * t, random_));
      }
      layers.emplace_back(*gpu_, base, segments);
    }
    return layers;
  }
};

TEST_P(LinearCosts, ThreeProjectionsTakeThreeLaunchesWithAnyNumberOfAdapters) {
  for (const auto& [num_adapters, has_order] : {std::pair{1, false}, {12, false}, {3, true}}) {
    int num_launches = 0;
    for (const auto& [name, kernel] :
         profile(projections(num_adapters, has_order), num_adapters).get<json::object_t>()) {
      num_launches += kernel.at("launches").get<int>();
    }
    EXPECT_EQ(num_launches, GetParam() == Path::kPlain ? 2 : 3) << num_adapters;
  }
}

TEST_P(LinearCosts, DecodingStepsOfOneBatchAreReplayed) {
  const std::vector<Layer> layers = projections(2, false);
  const Operand x(*gpu_, 2, 320);
  const Operand out(*gpu_, 2, 24);
  for (int step = 0; step < 4; ++step) {
    const std::vector<float> values = random_floats(product(2, 320), random_);
    const std::vector<float> expected = layers[step % 2].run(values);
    gpu_->write(values, x.tensor());
    gpu_->submit();
    const std::uint64_t before = gpu_->stream().num_replays();
    // Neither other adapters of the same LoRA ranks nor a longer block table changes the launches.
    // They change only the stream's table.
    gpu_->stream().put_variable(std::vector<int>(16 * step + 1));
    gpu_->linear(x.tensor(), std::array{layers[step % 2].op(0, out.tensor())});
    gpu_->submit();
    if (step >= 2) {
      EXPECT_EQ(gpu_->stream().num_replays(), before + 1);
    }
    EXPECT_TRUE(same_bits(out.read(), expected));
  }
}

GRAFT_ON_PATHS(LinearCosts, Path::kPlain, Path::kMma, Path::kWgmma);

using TensorCoreCosts = LinearCosts;

// An H100 can issue about 41 instructions in the time that it takes to read 16 x 16 4-bit weights.
TEST_P(TensorCoreCosts, DecodingFourBitWeightsIsNotBoundByInstructions) {
  const json loop = main_loop(Form::kInt4, 128, 8);
  EXPECT_EQ(loop.at("mma"), 128 * 1024 / (16 * 16));
  EXPECT_LE(loop.at("instructions").get<double>() / loop.at("mma").get<double>(), 35);
}

TEST_P(TensorCoreCosts, MainLoopsHaveNoBankConflictsAndUseEverySectorWhole) {
  const std::vector<std::pair<Form, int>> forms = {{Form::kInt4, 128}, {Form::kInt4, 32},
                                                   {Form::kInt8, 128}, {Form::kCodebook, 16},
                                                   {Form::kFp8, 128},  {Form::kBf16, 0}};
  for (const auto& [form, group_size] : forms) {
    for (const int num_tokens : {8, 64}) {
      SCOPED_TRACE(fmt::format("{}, {} tokens", name_of(form), num_tokens));
      const json loop = main_loop(form, group_size, num_tokens);
      EXPECT_EQ(loop.at("bank_conflicts"), 0);
      EXPECT_TRUE(loop.at("load_bytes") > 0 || !main_loop_copies());
      EXPECT_EQ(loop.at("load_sectors").get<int>() * 32, loop.at("load_bytes"));
    }
  }
}

// For the commonest types, the limit on instructions is that of 4-bit weights, scaled by the bytes.
// Q2_K, Q3_K and IQ4_XS are bound by instructions.
TEST_P(TensorCoreCosts, BlockTypesHaveNoBankConflictsAndFewInstructions) {
  using enum BlockType;
  for (const BlockScheme& scheme : block_schemes()) {
    SCOPED_TRACE(scheme.name);
    const json loop = main_loop(random_blocks(scheme, 128, 1024, random_), 8);
    EXPECT_EQ(loop.at("bank_conflicts"), 0);
    EXPECT_TRUE(loop.at("load_bytes") > 0 || !main_loop_copies());
    EXPECT_EQ(loop.at("excess_sectors"), 0);
    const bool is_common = std::ranges::count(std::array{kQ40, kQ4K, kQ6K, kQ80}, scheme.type) > 0;
    const double bits = 8.0 * scheme.block_bytes / scheme.block_cols;
    const double each = loop.at("instructions").get<double>() / loop.at("mma").get<double>();
    EXPECT_LE(each, is_common ? 35 * bits / 4 : 60);
  }
}

GRAFT_ON_PATHS(TensorCoreCosts, Path::kMma, Path::kWgmma);

using PlainCosts = LinearCosts;

// Each multiply-add costs one instruction, plus a quarter of a float4 load of x.
TEST_P(PlainCosts, MostInstructionsAreMultiplyAdds) {
  const Layer layer(*gpu_, random_weight(Form::kInt4, 32, 480, {}, random_), {{0, 32}});
  const json kernel = profile({&layer, 1}, 32).at("plain_matmul");
  EXPECT_LT(kernel.at("instructions").get<int>(), 2 * 32 * 480);
}

GRAFT_ON_PATHS(PlainCosts, Path::kPlain);

// The simulator refuses a launch that asks for more shared memory than its card has.
class SmallSharedMemory : public LinearCosts {
 protected:
  void SetUp() override {
    if (const char* card = std::getenv(kCard)) former_card_ = card;
    setenv(kCard, "l4", 1);
    cuda::driver().cuInit(0);
    LinearCosts::SetUp();
  }

  void TearDown() override {
    gpu_.reset();
    former_card_ ? setenv(kCard, former_card_->c_str(), 1) : unsetenv(kCard);
    cuda::driver().cuInit(0);
  }

 private:
  static constexpr const char* kCard = "GRAFT_SIM_CARD";
  std::optional<std::string> former_card_;
};

TEST_P(SmallSharedMemory, EveryFormRunsInEveryTile) {
  ASSERT_EQ(gpu_->device().gpu().max_shared_bytes, 99 * 1024);
  for (const Form form : {Form::kInt4, Form::kInt8, Form::kCodebook, Form::kFp8, Form::kF16}) {
    for (const int group_size : {16, 128}) {
      const auto weight = random_weight(form, 16, 128, {group_size}, random_);
      const std::vector<float> x = random_floats(weight.cols, random_);
      const Layer layer(*gpu_, weight, {{0, 1}});
      for (const int tile_tokens : {8, 16, 32, 64, 128}) {
        tuning().tile_tokens = tile_tokens;
        expect_layer(layer.run(x), GetParam(), weight, {{0, 1}}, x);
      }
    }
  }
}

TEST_P(SmallSharedMemory, TheWidestBlockTypesRunInTheWidestTile) {
  tuning().tile_tokens = 128;
  for (const BlockType type : {BlockType::kQ4K, BlockType::kQ6K, BlockType::kQ80}) {
    const auto weight = random_blocks(scheme_of(type), 16, 256, random_);
    const std::vector<float> x = random_floats(weight.cols, random_);
    expect_layer(Layer(*gpu_, weight, {{0, 1}}).run(x), GetParam(), weight, {{0, 1}}, x);
  }
}

GRAFT_ON_PATHS(SmallSharedMemory, Path::kMma);

}  // namespace
}  // namespace graft::test
