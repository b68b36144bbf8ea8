// Refusals, the --quantization flag, rounding at load and the KV cache's scales.

#include <fmt/format.h>

#include <cmath>
#include <random>

#include "graft/errors.h"
#include "quant/checkpoint.h"

namespace graft::test {
namespace {

using ::testing::ElementsAre;
using Role = ModuleSpec::Role;

StoredTensor floats(const std::string& name, Shape shape, const std::vector<float>& values) {
  return make_tensor(name, DType::kF32, std::move(shape), values);
}

std::string compressed_tensors(std::string_view fields) {
  return fmt::format(R"({{"quant_method": "compressed-tensors", {}}})", fields);
}

std::string quark(std::string_view rest) {
  return fmt::format(R"({{"quant_method": "quark", "export": {{}}, "global_quant_config": {}}})",
                     rest);
}

std::string with_weights(std::string_view fields) {
  return compressed_tensors(fmt::format(
      R"("config_groups": {{"g": {{"targets": ["Linear"], "weights": {{{}}}}}}})", fields));
}

std::string with_transform(std::string_view location) {
  return compressed_tensors(fmt::format(
      R"("transform_config": {{"config_groups": {{"r": {{"apply": [{{"location": "{}"}}]}}}}}})",
      location));
}

TEST(WeightReader, RefusesWhatItCannotReadByName) {
  const std::vector<std::array<std::string, 2>> cases = {
      {R"({"quant_method": "hqq"})", "'hqq'"},
      {R"({"quant_method": "hqq"})", "is not among the methods"},
      {R"({"bits": 4, "group_size": 64})", "MLX"},
      {R"({"quant_method": "awq", "version": "gemv_fast"})", "'gemv_fast'"},
      {R"({"quant_method": "awq", "version": "marlin"})", "'marlin'"},
      {R"({"quant_method": "awq", "backend": "llm-awq"})", "'llm-awq'"},
      {R"({"quant_method": "awq", "rotation": "hadamard"})", "rotation"},
      {R"({"quant_method": "awq", "group_size": 0})", "group_size"},
      {R"({"quant_method": "gptq", "bits": 5})", "bits' is 5"},
      {R"({"quant_method": "gptq", "checkpoint_format": "bitblas"})", "'bitblas'"},
      {R"({"quant_method": "gptq", "is_marlin_format": true})", "is_marlin_format"},
      {R"({"quant_method": "gptq", "rotation": "hadamard"})", "rotation"},
      {R"({"quant_method": "gptq", "dynamic": {"+:(": {}}})", "pattern"},
      {R"({"quant_method": "auto-round", "data_type": "mx_fp"})", "'mx_fp'"},
      {R"({"quant_method": "auto-round", "packing_format": "auto_round:mlx"})", "auto_round:mlx"},
      {R"({"quant_method": "auto-round", "rotation_config": {"a": 1}})", "rotation"},
      {R"({"quant_method": "fp8", "fmt": "e5m2"})", "'e5m2'"},
      {R"({"quant_method": "fp8", "weight_block_size": [128]})", "weight_block_size"},
      {R"({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"})", "'W4A16_AWQ'"},
      {R"({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "W8A16"}}})",
       "'W8A16'"},
      {R"({"quant_method": "quark"})", "'quantization_config.export'"},
      {R"({"quant_method": "quark", "export": {"weight_format": "fake_quantized"}})", "fake"},
      {quark(R"({"weight": {"dtype": "fp6_e2m3"}})"), "'fp6_e2m3'"},
      {quark(R"({"weight": {"dtype": "fp4", "scale_format": "e5m3"}})"), "'e5m3'"},
      {quark(R"({"weight": {"dtype": "int8", "qscheme": "per_channel", "ch_axis": 1}})"),
       "ch_axis"},
      {quark(R"({"weight": [{"dtype": "fp8_e4m3", "qscheme": "per_tensor"}, {}]})"), "stages"},
      {quark(R"({"bias": {"dtype": "int8"}})"), "biases"},
      {quark(R"({}, "algo_config": [{"name": "rotation", "r4": true}])"), "rotation"},
      {compressed_tensors(R"("format": "marlin-24")"), "'marlin-24'"},
      {compressed_tensors(R"("sparsity_config": {"format": "sparse-24-bitmask"})"), "sparse"},
      {compressed_tensors(R"("config_groups": {"W9A9": ["Linear"]})"), "W9A9"},
      {with_transform("input"), "rotation at run time"},
      {with_weights(R"("type": "float", "num_bits": 6)"), "num_bits' is 6"},
      {with_weights(R"("strategy": "token")"), "'token'"},
      {with_weights(R"("strategy": "block", "block_structure": "128x")"), "block_structure"},
  };
  for (const auto& [config, cause] : cases) {
    EXPECT_THAT([text = config] { Checkpoint(text, {}); },
                throws_with<CheckpointError>("config.json", cause))
        << config;
  }
}

TEST(WeightReader, AConfigWithOnlyDenseTensorsIsNotQuantized) {
  for (const std::string& config : {std::string("{}"), with_transform("weight_input"),
                                    compressed_tensors(R"("sparsity_config": {})")}) {
    const Checkpoint checkpoint(config, {floats("m.weight", {1, 2}, {1, 2})});
    EXPECT_FALSE(checkpoint.reader.is_quantized());
    EXPECT_THAT(checkpoint.values("m", 1, 2), ElementsAre(1, 2));
  }
}

TEST(WeightReader, RefusesWeightsThatWereSavedBeforeRounding) {
  const Checkpoint checkpoint(
      with_weights(R"("num_bits": 8)"),
      {floats("m.weight", {1, 1}, {1}), floats("m.weight_scale", {1}, {1})});
  EXPECT_THAT([&] { (void)checkpoint.values("m", 1, 1); },
              throws_with<CheckpointError>("m.weight", "save_compressed"));
}

TEST(WeightReader, AnExactTargetBeatsPatternsWhichGoInSortedOrder) {
  const std::string config = compressed_tensors(R"("config_groups": {
      "a": {"targets": ["Linear"], "weights": {"num_bits": 5}},
      "b": {"targets": ["re:x.*"], "weights": {"num_bits": 6}},
      "c": {"targets": ["re:.*y"], "weights": {"num_bits": 7}},
      "d": {"targets": ["xxy"], "weights": {"num_bits": 8}}})");
  for (const auto& [name, bits] : {std::pair{"zx", 5}, {"xz", 6}, {"xy", 7}, {"xxy", 8}}) {
    const std::string module = name;
    const Checkpoint checkpoint(
        config, {make_tensor(module + ".weight", DType::kI8, {1, 1}, std::vector<std::int8_t>{1}),
                 floats(module + ".weight_scale", {1}, {1})});
    EXPECT_EQ(checkpoint.reader.read({module, Role::kLinear, 1, 1}).format,
              fmt::format("compressed-tensors INT{}, per tensor", bits));
  }
}

TEST(QuantizationFlag, MayRepeatTheCheckpointInAnyOfVllmsSpellings) {
  const std::vector<std::array<std::string, 2>> cases = {
      {"awq-gemm", "awq"},          {"awq-gemm", "AWQ_Marlin"},
      {"awq-gemm", "None"},         {"gptq-4", "gptq_marlin"},
      {"gptq-4", "moe_wna16"},      {"auto-round-sym", "inc"},
      {"auto-round-sym", "gptq"},   {"ct-w8a8", "compressed-tensors"},
      {"bnb-int8", "bitsandbytes"}, {"modelopt-nvfp4", "modelopt_fp4"}};
  for (const auto& [recipe, flag] : cases) {
    const auto folder = fixture("quantized") / recipe;
    const std::string keys = "model.layers.0.self_attn.k_proj";
    const Checkpoint checkpoint(folder, flag);
    EXPECT_TRUE(checkpoint.reader.is_quantized());
    EXPECT_EQ(checkpoint.values(keys, 64, 192), Checkpoint(folder).values(keys, 64, 192));
  }
}

TEST(QuantizationFlag, MayNotContradictTheCheckpoint) {
  const std::vector<std::array<std::string, 3>> cases = {
      {"awq-gemm", "gptq", "quantized with awq"},
      {"awq-gemm", "int8", "quantized with awq"},
      {"gptq-4", "bitsandbytes", "quantized with gptq"},
      {"ct-fp8-dynamic", "fp8", "quantized with compressed-tensors"},
      {"modelopt-fp8-kv", "modelopt_fp4", "quantized with modelopt"},
      {"plain", "awq", "declares no quantization"},
      {"plain", "hqq", "not a method"}};
  for (const auto& [recipe, flag, cause] : cases) {
    const auto load = [name = recipe, value = flag] {
      Checkpoint(fixture("quantized") / name, value);
    };
    EXPECT_THAT(load, throws_with<OptionError>(flag, cause));
  }
}

// Rows of very different sizes, the first all zero.
std::vector<float> random_weights(int rows, int cols) {
  std::mt19937 random(0);
  std::vector<float> values(product(rows, cols));
  for (int i = cols; i < rows * cols; ++i) {
    values[i] = std::ldexp(std::normal_distribution<float>()(random), i / cols % 7);
  }
  return values;
}

// Calls check(weight, rounded weight, largest magnitude in its block) for each weight.
void check_rounding(const std::string& flag, int block_rows, int block_cols,
                    const std::function<void(float, float, float)>& check) {
  constexpr int kRows = 131;
  constexpr int kCols = 261;
  const std::vector<float> plain = random_weights(kRows, kCols);
  const Checkpoint checkpoint("null", {floats("m.weight", {kRows, kCols}, plain)}, flag);
  const std::vector<float> rounded = checkpoint.values("m", kRows, kCols);
  const auto block_of = [&](int i) {
    return i / kCols / block_rows * kCols + i % kCols / block_cols;
  };
  std::vector<float> largest(plain.size());
  for (int i = 0; i < kRows * kCols; ++i) {
    largest[block_of(i)] = std::max(largest[block_of(i)], std::abs(plain[i]));
  }
  for (int i = 0; i < kRows * kCols && !::testing::Test::HasFailure(); ++i) {
    check(plain[i], rounded[i], largest[block_of(i)]);
  }
}

TEST(AtLoad, Int8IsTheNearestStepOfItsGroup) {
  const auto check = [](float plain, float rounded, float largest) {
    const float step = largest / 127;
    EXPECT_EQ(rounded, step == 0 ? 0 : std::nearbyint(plain / step) * step);
  };
  check_rounding("int8", 1, 128, check);
  check_rounding("int8_per_channel_weight_only", 1, 999, check);
}

TEST(AtLoad, Int4BeatsRoundingOnEachGroupsWholeRange) {
  constexpr int kRows = 9;
  constexpr int kCols = 261;
  const std::vector<float> plain = random_weights(kRows, kCols);
  const Checkpoint checkpoint("null", {floats("m.weight", {kRows, kCols}, plain)}, "int4");
  const std::vector<float> rounded = checkpoint.values("m", kRows, kCols);
  double total = 0;
  double simple_total = 0;
  for (int first = 0, count = 0; first < kRows * kCols; first += count) {
    count = std::min(64, kCols - first % kCols);
    const auto group = std::span(plain).subspan(first, count);
    const float low = std::min(0.0F, std::ranges::min(group));
    const float step = std::max((std::max(0.0F, std::ranges::max(group)) - low) / 15, 1e-30F);
    const float zero = std::round(-low / step);
    const float largest = std::max(-low, std::ranges::max(group));
    double error = 0;
    double simple_error = 0;
    for (int i = first; i < first + count; ++i) {
      const float level = std::clamp(std::round(plain[i] / step), -zero, 15 - zero);
      const double importance = 0.4 * largest + std::abs(plain[i]);
      error += importance * std::pow(rounded[i] - plain[i], 2);
      simple_error += importance * std::pow(level * step - plain[i], 2);
    }
    EXPECT_LE(error, simple_error * 1.0001) << first;
    total += error;
    simple_total += simple_error;
  }
  EXPECT_LT(total, 0.98 * simple_total);
}

TEST(AtLoad, Fp8IsWithinHalfAPlaceOfThreeBits) {
  const auto check = [](float plain, float rounded, float largest) {
    const float subnormal_step = largest / 448 * 0x1p-9F;
    EXPECT_NEAR(rounded, plain, std::max(std::abs(plain) / 16, subnormal_step * 0.501F));
    if (std::abs(plain) == largest) {
      EXPECT_FLOAT_EQ(rounded, plain);
    }
  };
  check_rounding("fp8", 1, 999, check);
  check_rounding("fp8_per_block", 128, 128, check);
  check_rounding("fp8_per_tensor", 999, 999, check);
}

TEST(AtLoad, Nf4KeepsTheLargestOfEachBlockWhateverTheWidth) {
  const std::vector<float> plain = random_weights(5, 107);
  const Checkpoint checkpoint("null", {floats("m.weight", {5, 107}, plain)}, "bitsandbytes");
  const std::vector<float> rounded = checkpoint.values("m", 5, 107);
  for (auto first = plain.begin(); first < plain.end();) {
    const auto last = first + std::min<std::ptrdiff_t>(64, plain.end() - first);
    const auto largest = std::ranges::max_element(first, last, {}, [](float x) { return x * x; });
    EXPECT_EQ(rounded[largest - plain.begin()], *largest);
    first = last;
  }
}

TEST(AtLoad, LeavesEmbeddingsAndTheHeadAlone) {
  const Checkpoint checkpoint("null", {floats("m.weight", {1, 2}, {1, 2})}, "int8");
  EXPECT_TRUE(checkpoint.reader.is_quantized());
  EXPECT_TRUE(checkpoint.reader.read({"m", Role::kEmbedding, 1, 2}).weight.is_dense());
  EXPECT_TRUE(checkpoint.reader.read({"m", Role::kHead, 1, 2}).weight.is_dense());
  EXPECT_FALSE(checkpoint.reader.read({"m", Role::kLinear, 1, 2}).weight.is_dense());
}

TEST(AtLoad, RoundsFusedExpertsButNotWhatIsToStayDense) {
  const Checkpoint checkpoint(
      "null", {floats("e.gate_up_proj", {2, 2, 1}, {1, 2, 3, 4}), floats("m.weight", {1, 1}, {1})},
      "fp8");
  const ModuleSpec up = {.name = "e.1.up_proj", .rows = 1, .cols = 1, .num_experts = 2};
  EXPECT_FALSE(checkpoint.reader.read(up).weight.is_dense());
  EXPECT_THAT(checkpoint.values(up), ElementsAre(::testing::FloatEq(4)));
  EXPECT_TRUE(checkpoint.reader.read({.name = "m", .rows = 1, .cols = 1, .stays_dense = true})
                  .weight.is_dense());
}

constexpr const char* kFp8 = R"({"quant_method": "fp8"})";

TEST(KvScales, AreSkippedInALayerWithNoCache) {
  const Checkpoint checkpoint(kFp8, {floats("visual.blocks.0.attn.k_scale", {}, {2})});
  EXPECT_NO_THROW(checkpoint.ledger.require_all_used(""));
}

TEST(KvScales, AreFoundUnderEachToolsName) {
  for (const auto& [key, value] : {std::pair{"a.k_scale", "a.v_scale"},
                                   {"a.k_proj.k_scale", "a.v_proj.v_scale"},
                                   {"a.qkv_proj.k_scale", "a.qkv_proj.v_scale"},
                                   {"a.k_proj.output_scale", "a.v_proj.output_scale"}}) {
    const Checkpoint checkpoint(kFp8, {floats(key, {2, 1, 1}, {2, 3}), floats(value, {}, {4}),
                                       floats("a.q_scale", {1}, {5})});
    const KvScales scales = checkpoint.reader.read_kv_scales("a", 2).value();
    EXPECT_THAT(scales.key, ElementsAre(2, 3));
    EXPECT_THAT(scales.value, ElementsAre(4));
    EXPECT_NO_THROW(checkpoint.ledger.require_all_used(""));
  }
  const Checkpoint shared(kFp8, {floats("a.kv_scale", {}, {7})});
  EXPECT_THAT(shared.reader.read_kv_scales("a", 2).value().value, ElementsAre(7));
}

TEST(KvScales, ForAnotherKindOfCacheAreSkipped) {
  const Checkpoint checkpoint(R"({"quant_algo": "NVFP4", "kv_cache_quant_algo": "NVFP4"})",
                              {floats("a.k_scale", {}, {1}), floats("a.v_scale", {}, {1})});
  EXPECT_FALSE(checkpoint.reader.read_kv_scales("a", 1).has_value());
  EXPECT_NO_THROW(checkpoint.ledger.require_all_used(""));
}

TEST(KvScales, MustBePositiveAndFitTheHeads) {
  for (const StoredTensor& key : {floats("a.k_scale", {}, {0}), floats("a.k_scale", {}, {-1}),
                                  floats("a.k_scale", {3}, {1, 1, 1})}) {
    const Checkpoint checkpoint(kFp8, {key, floats("a.v_scale", {}, {1})});
    EXPECT_THAT([&] { (void)checkpoint.reader.read_kv_scales("a", 2); },
                throws_with<CheckpointError>("a.k_scale"));
  }
}

}  // namespace
}  // namespace graft::test
