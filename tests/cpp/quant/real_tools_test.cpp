// Tests files written by the real quantizers, both intact and with each common kind of damage.

#include <fmt/format.h>

#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>

#include "graft/errors.h"
#include "quant/checkpoint.h"
#include "support/test_names.h"

namespace graft::test {
namespace {

using ::testing::ElementsAre;

constexpr const char* kAttention = "model.layers.0.self_attn";
constexpr const char* kKeys = "model.layers.0.self_attn.k_proj";

// A few modules that a real tool quantized, with that tool's own dequantized values.
class Sample {
 public:
  explicit Sample(const std::string& recipe, const char* kind = "quantized")
      : folder_(fixture(kind) / recipe), expected_(Config::read(folder_ / "expected.json")) {}

  static std::vector<std::string> recipes(const char* kind = "quantized") {
    std::vector<std::string> names;
    for (const auto& entry : std::filesystem::directory_iterator(fixture(kind))) {
      names.push_back(entry.path().filename());
    }
    std::ranges::sort(names);
    return names;
  }

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  [[nodiscard]] Config kv_scales() const { return *expected_.child("kv_scales"); }
  [[nodiscard]] std::vector<StoredTensor> tensors() const { return map_model_tensors(folder_); }

  // Loads `tensors` in place of the folder's, as a model would.
  void load(std::vector<StoredTensor> tensors, bool has_values = true) const {
    Checkpoint checkpoint(folder_, Config::read(folder_ / "config.json"), std::move(tensors), "",
                          has_values);
    (void)checkpoint.reader.read_kv_scales(kAttention, 1);
    for (const Json& each : expected_.json()["cases"]) {
      (void)checkpoint.reader.read(spec_of(each));
    }
    checkpoint.ledger.require_all_used("");
  }

  void expect_values(const Checkpoint& checkpoint) const {
    for (const Json& each : expected_.json()["cases"]) {
      SCOPED_TRACE(each["module"]);
      const auto values = checkpoint.values(spec_of(each));
      expect_samples(values, each["samples"]);
      expect_row_sums(values, each["row_sums"]);
    }
  }

 private:
  // Tools multiply the same two or three factors in different orders, so results differ by a few
  // float32 roundings.
  static constexpr double kRelativeError = 3e-7;

  [[nodiscard]] ModuleSpec spec_of(const Json& one) const {
    return {.name = one["module"],
            .rows = one["shape"][0],
            .cols = one["shape"][1],
            .num_experts = expected_.get("num_experts", 0),
            .is_transposed = expected_.get("is_transposed", false)};
  }

  void expect_samples(const std::vector<float>& values, const std::vector<double>& samples) const {
    const std::size_t stride = expected_.require<int>("stride");
    ASSERT_EQ(samples.size(), ceil_div(values.size(), stride));
    for (std::size_t i = 0; i < samples.size(); ++i) {
      ASSERT_NEAR(values[i * stride], samples[i], kRelativeError * std::abs(samples[i])) << i;
    }
  }

  static void expect_row_sums(const std::vector<float>& values, const std::vector<double>& sums) {
    const std::size_t cols = values.size() / sums.size();
    for (std::size_t n = 0; n < sums.size(); ++n) {
      double sum = 0;
      double magnitude = 0;
      for (std::size_t k = 0; k < cols; ++k) {
        const double term = values[n * cols + k] * (2 + std::cos(static_cast<double>(k)));
        sum += term;
        magnitude += std::abs(term);
      }
      ASSERT_NEAR(sum, sums[n], kRelativeError * magnitude) << "row " << n;
    }
  }

  std::filesystem::path folder_;
  Config expected_;
};

// Whether graft computes with the tensor. The others may be absent or hold anything.
bool is_needed(const StoredTensor& tensor) {
  return tensor.name.find(".input_") == std::string::npos && !tensor.name.ends_with(".bias");
}

// Whether the format gives the tensor a default.
bool is_optional(const std::string& recipe, const std::string& name) {
  return name.ends_with("weight_shape") || name.ends_with("weight_format") ||
         (recipe.starts_with("torchao") && name.ends_with("zero_point")) ||
         (name.ends_with("g_idx") && !recipe.ends_with("act-order"));
}

StoredTensor with_bytes(const StoredTensor& tensor, Shape shape,
                        const std::vector<std::byte>& bytes) {
  return make_tensor(tensor.name, tensor.dtype, std::move(shape), bytes);
}

class EveryRecipe : public ::testing::TestWithParam<std::string> {
 protected:
  // Applies `damage` to each needed tensor in turn. Where it returns true, expects an error that
  // names the tensor.
  void expect_each_named(const std::function<bool(StoredTensor&)>& damage) const {
    const std::vector<StoredTensor> sound = sample_.tensors();
    for (std::size_t i = 0; i < sound.size(); ++i) {
      std::vector<StoredTensor> tensors = sound;
      if (!is_needed(sound[i]) || !damage(tensors[i])) continue;
      EXPECT_THAT([&] { sample_.load(tensors); }, throws_with<CheckpointError>(sound[i].name));
    }
  }

  Sample sample_{GetParam()};
};

TEST_P(EveryRecipe, EqualsTheToolsOwnDequantization) {
  sample_.expect_values(Checkpoint(sample_.folder()));
}

TEST_P(EveryRecipe, UsesEveryTensor) { EXPECT_NO_THROW(sample_.load(sample_.tensors())); }

TEST_P(EveryRecipe, GivesTheKvScalesThatItHas) {
  const auto scales = Checkpoint(sample_.folder()).reader.read_kv_scales(kAttention, 1);
  ASSERT_EQ(scales.has_value(), GetParam().ends_with("-kv"));
  if (!scales) return;
  EXPECT_THAT(scales->key, ElementsAre(sample_.kv_scales().require<double>("k")));
  EXPECT_THAT(scales->value, ElementsAre(sample_.kv_scales().require<double>("v")));
}

TEST_P(EveryRecipe, NamesAMissingTensor) {
  for (const StoredTensor& lost : sample_.tensors()) {
    if (!is_needed(lost) || is_optional(GetParam(), lost.name)) continue;
    std::vector<StoredTensor> tensors = sample_.tensors();
    std::erase_if(tensors, [&](const StoredTensor& each) { return each.name == lost.name; });
    const std::string last_part = lost.name.substr(lost.name.rfind('.') + 1);
    EXPECT_THAT([&] { sample_.load(tensors); }, throws_with<CheckpointError>(last_part));
  }
}

TEST_P(EveryRecipe, NamesAnExtraTensor) {
  std::vector<StoredTensor> tensors = sample_.tensors();
  const std::string module = tensors.back().name.substr(0, tensors.back().name.find("_proj") + 5);
  tensors.push_back(make_tensor(module + ".pre_quant_scale", DType::kF32, {1}, std::vector{1.0F}));
  EXPECT_THAT([&] { sample_.load(tensors); }, throws_with<CheckpointError>("pre_quant_scale"));
}

TEST_P(EveryRecipe, NamesACutTensor) {
  expect_each_named([](StoredTensor& tensor) {
    Shape shape = tensor.shape.empty() ? Shape{1} : tensor.shape;
    const std::size_t size = tensor.bytes.size() - tensor.bytes.size() / shape[0];
    --shape[0];
    tensor = with_bytes(tensor, shape, {tensor.bytes.begin(), tensor.bytes.begin() + size});
    return true;
  });
}

TEST_P(EveryRecipe, NamesATensorOfTheWrongType) {
  expect_each_named([](StoredTensor& tensor) {
    tensor = make_tensor(tensor.name, DType::kU16, tensor.shape,
                         std::vector<std::uint16_t>(tensor.num_elements()));
    return true;
  });
}

TEST_P(EveryRecipe, NamesATensorWithANan) {
  expect_each_named([](StoredTensor& tensor) {
    const bool holds_codes = GetParam() == "bnb-nf4-in-bf16" && tensor.name.ends_with(".weight");
    const bool is_float = is_plain_float(tensor.dtype) || tensor.dtype == DType::kF8E4M3 ||
                          (tensor.dtype == DType::kU8 && tensor.name.ends_with("weight_scale"));
    std::vector<std::byte> bytes(tensor.bytes.begin(), tensor.bytes.end());
    std::fill_n(bytes.rbegin(), size_of(tensor.dtype), std::byte{0xFF});
    tensor = with_bytes(tensor, tensor.shape, bytes);
    return is_float && !holds_codes;
  });
}

INSTANTIATE_TEST_SUITE_P(RealTools, EveryRecipe, ::testing::ValuesIn(Sample::recipes()),
                         as_test_name);

// A recipe's folder with `patch` merged into its quantization_config, and no side file.
struct Patched : TempFolder {
  Patched(const std::string& recipe, std::string_view patch) : TempFolder("quantized/" + recipe) {
    std::filesystem::remove(path() / "quantize_config.json");
    std::filesystem::remove(path() / "hf_quant_config.json");
    patch_json("config.json", fmt::format(R"({{"quantization_config": {}}})", patch));
  }
};

std::string weights(std::string_view fields) {
  return fmt::format(R"({{"config_groups": {{"group_0": {{"weights": {{{}}}}}}}}})", fields);
}

TEST(RealTools, AConfigThatContradictsTheTensorsIsAnError) {
  const std::vector<std::array<std::string, 3>> cases = {
      {"awq-gemm", R"({"group_size": 32})", "groups of 32"},
      {"awq-gemm", R"({"bits": 8})", "only for 4"},
      {"awq-gemm", R"({"version": "gemv"})", "qweight"},
      {"awq-gemv", R"({"version": null})", "qweight"},
      {"awq-gemv", R"({"group_size": 32})", "groups of 32"},
      {"awq-gemm", R"({"quant_method": "gptq"})", "qweight"},
      {"awq-gemm", "null", "declares no quantization"},
      {"gptq-4", R"({"bits": 8})", "8-bit"},
      {"gptq-4", R"({"group_size": 64})", "groups of 64"},
      {"gptq-4", R"({"checkpoint_format": "gptq_v2"})", "version 1, but"},
      {"auto-round-sym", R"({"packing_format": "auto_round"})", "version 1, but"},
      {"auto-round-sym", R"({"extra_config": null})", "qweight"},
      {"gptq-dynamic", R"({"dynamic": null})", "qweight"},
      {"ct-w4a16", weights(R"("num_bits": 8)"), "INT8"},
      {"ct-w4a16", weights(R"("group_size": 32)"), "groups of 32"},
      {"ct-w4a16", weights(R"("symmetric": false)"), "weight_zero_point"},
      {"ct-w4a16", weights(R"("actorder": "group")"), "weight_g_idx"},
      {"ct-w4a16-asym", weights(R"("symmetric": true)"), "weight_zero_point"},
      {"ct-w8a8", weights(R"("num_bits": 4)"), "do not fit 4 bits"},
      {"ct-w8a8", weights(R"("type": "float")"), "F8_E4M3"},
      {"ct-fp8-dynamic", weights(R"("strategy": "tensor")"), "per tensor"},
      {"ct-nvfp4", weights(R"("strategy": "group")"), "weight_scale"},
      {"modelopt-nvfp4", R"({"quant_algo": "FP8"})", "F8_E4M3"},
      {"modelopt-fp8-channel", R"({"quant_algo": "FP8"})", "per tensor"},
      {"quark-int4-order", R"({"global_quant_config": {"weight": {"group_size": 64}}})",
       "groups of 64"},
      {"quark-mixed", R"({"layer_quant_config": null})", "weight"},
      {"torchao-int8", "null", "declares no quantization"},
      {"bnb-nf4", R"({"load_in_8bit": true})", "8-bit"},
      {"bnb-int8", R"({"load_in_8bit": false, "_load_in_8bit": false})", "quant_state"},
      {"ct-fp8-dynamic", "null", "declares no quantization"},
  };
  for (const auto& [recipe, patch, cause] : cases) {
    SCOPED_TRACE(recipe + patch);
    const Patched folder(recipe, patch);
    EXPECT_THAT([&] { (void)Checkpoint(folder.path()).values(kKeys, 64, 192); },
                throws_with<CheckpointError>(kKeys, cause));
  }
}

TEST(RealTools, OtherSpellingsOfAConfigGiveTheSameWeights) {
  const std::vector<std::array<std::string, 2>> cases = {
      {"awq-gemm", R"({"quant_method": "AWQ", "version": "GEMM"})"},
      {"awq-gemm", R"({"version": null, "bits": null, "zero_point": null})"},
      {"awq-gemm", R"({"quant_method": null, "w_bit": 4, "group_size": null, "q_group_size": 64})"},
      {"gptq-4", R"({"checkpoint_format": null, "format": null, "sym": null})"},
      {"gptq-4-act-order", R"({"desc_act": false})"},
      {"gptq-4-v2", R"({"checkpoint_format": null, "format": "gptq_v2"})"},
      {"auto-round-sym", R"({"packing_format": null})"},
      {"auto-round-sym",
       R"({"extra_config": {"k_proj": null, "attn\\.k_.*": {"bits": 8, "group_size": 32}}})"},
      {"ct-w4a16", weights(R"("strategy": null, "symmetric": null, "type": null)")},
      {"ct-w4a16", R"({"config_groups": {"group_0": {"targets": ["renamed.k_proj"]}}})"},
      {"ct-fp8-block", weights(R"("block_structure": "128x128")")},
      {"ct-nvfp4", R"({"config_groups": {"group_0": null, "NVFP4": ["Linear"]}})"},
      {"ct-fp8-dynamic", R"({"quant_method": "fbgemm_fp8"})"},
      {"ct-fp8-dynamic", R"({"quant_method": "fp8"})"},
      {"ct-fp8-static-kv", R"({"quant_method": "fp8"})"},
      {"ct-fp8-block", R"({"quant_method": "fp8"})"},
      {"ct-fp8-block", R"({"quant_method": "fp8", "weight_block_size": [128, 128]})"},
      {"ct-mxfp8", R"({"quant_method": "fp8", "weight_block_size": [1, 32]})"},
      {"modelopt-fp8-kv", R"({"quant_method": "fp8"})"},
      {"modelopt-nvfp4", R"({"quant_algo": "MIXED_PRECISION", "quantized_layers":
          {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "NVFP4", "group_size": 16}}})"},
      {"bnb-fp4", R"({"quant_method": null, "bnb_4bit_quant_type": "nf4"})"},
  };
  for (const auto& [recipe, patch] : cases) {
    SCOPED_TRACE(recipe + patch);
    Sample(recipe).expect_values(Checkpoint(Patched(recipe, patch).path()));
  }
}

TEST(RealTools, ASideFileAloneIsEnough) {
  for (const std::string recipe : {"gptq-4-v2", "gptq-dynamic", "modelopt-nvfp4"}) {
    const TempFolder folder("quantized/" + recipe);
    folder.patch_json("config.json", R"({"quantization_config": null})");
    Sample(recipe).expect_values(Checkpoint(folder.path()));
  }
}

TEST(RealTools, ASideFileFillsInTheGptqVersionButMayNotContradictIt) {
  const TempFolder folder("quantized/gptq-4-v2");
  folder.patch_json("config.json",
                    R"({"quantization_config": {"checkpoint_format": null, "format": null}})");
  Sample("gptq-4-v2").expect_values(Checkpoint(folder.path()));
  folder.patch_json("config.json", R"({"quantization_config": {"checkpoint_format": "gptq"}})");
  EXPECT_THAT([&] { Checkpoint{folder.path()}; },
              throws_with<CheckpointError>("checkpoint_format", "quantize_config.json"));
}

TEST(RealTools, NestedConfigsAreFound) {
  const Sample sample("ct-w4a16");
  const std::string inner =
      Config::read(sample.folder() / "config.json").json()["quantization_config"].dump();
  for (const std::string& text : {R"({"text_config": {"quantization_config": )" + inner + "}}",
                                  R"({"compression_config": )" + inner + "}"}) {
    sample.expect_values(
        Checkpoint(sample.folder(), Config::parse(text, "config.json"), sample.tensors(), ""));
  }
}

TEST(RealTools, RoundingAtLoadGivesTheToolsOwnNf4) {
  const Sample sample("bnb-nf4");
  sample.expect_values(Checkpoint(fixture("quantized/plain"), "bitsandbytes"));
}

TEST(Torchao, KeepsFourBitIntegersAtFourBits) {
  for (const auto& [recipe, bits] : {std::pair{"torchao-8da4w", 4}, {"torchao-int6-asym", 8}}) {
    const auto read =
        Checkpoint(Sample(recipe).folder()).reader.read({.name = kKeys, .rows = 64, .cols = 192});
    EXPECT_EQ(std::get<AffineIntForm>(read.weight.form).codes.bits, bits);
  }
}

TEST(Torchao, NamesAClassOrAnAttributeThatItDoesNotRead) {
  const std::vector<std::array<std::string, 4>> cases = {
      {"quantized/torchao-int8", "model.safetensors", "Int8Tensor", "MXX8Tensor"},
      {"quantized/torchao-int8", "model.safetensors", "weight_zero_point\":{",
       "weight_act_pre_scale\":{"},
      {"models/llama-mha-torchao-mixed-pickled", "pytorch_model.bin", "Int8Tensor", "MXX8Tensor"},
      {"models/llama-mha-torchao-affine", "pytorch_model.bin", "PlainAQT", "TiledAQT"}};
  for (const auto& [source, file, from, to] : cases) {
    const TempFolder folder(source);
    std::string text = folder.read(file);
    text.replace(text.find(from), from.size(), to);
    if (const std::size_t growth = to.size() - from.size(); growth > 0) {
      const std::uint64_t header_bytes =
          load_unaligned<std::uint64_t>(std::as_bytes(std::span(text)).data()) + growth;
      std::memcpy(text.data(), &header_bytes, sizeof(header_bytes));
    }
    folder.write(file, text);
    const std::string word = to.starts_with("weight") ? "act_pre_scale" : to;
    EXPECT_THAT([&] { Checkpoint{folder.path()}; }, throws_with<CheckpointError>(file, word));
  }
}

TEST(Experts, EqualTheToolsOwnDequantizationAndUseEveryTensor) {
  for (const std::string& recipe : Sample::recipes("experts")) {
    SCOPED_TRACE(recipe);
    const Sample sample(recipe, "experts");
    sample.expect_values(Checkpoint(sample.folder()));
    EXPECT_NO_THROW(sample.load(sample.tensors()));
    EXPECT_NO_THROW(sample.load(sample.tensors(), false));
  }
}

TEST(Experts, ATensorThatIsCutOrExtraIsAnError) {
  for (const std::string& recipe : Sample::recipes("experts")) {
    const Sample sample(recipe, "experts");
    const std::vector<StoredTensor> sound = sample.tensors();
    for (std::size_t i = 0; i < sound.size(); ++i) {
      SCOPED_TRACE(recipe + " " + sound[i].name);
      std::vector<StoredTensor> tensors = sound;
      tensors.push_back(make_tensor(sound[i].name + "_bias", DType::kF32, {1}, std::vector{1.0F}));
      EXPECT_THAT([&] { sample.load(tensors); }, throws_with<CheckpointError>("_bias"));
      if (sound[i].shape.size() != 3) continue;
      tensors.pop_back();
      tensors[i].bytes = sound[i].bytes.first(sound[i].bytes.size() / 2);
      tensors[i].shape[0] = 1;
      EXPECT_THAT([&] { sample.load(tensors); }, throws_with<CheckpointError>("_proj"));
    }
  }
}

constexpr const char* kExperts = "model.layers.0.experts";

// `rename` converts each tensor of a recipe's k_proj into a fused expert tensor. Checks that expert
// 1 of 2 then has that k_proj as its gate and up.
void expect_gate_and_up(const std::string& recipe, bool is_transposed,
                        const std::function<StoredTensor(StoredTensor, std::string)>& rename,
                        std::string_view patch = "{}") {
  SCOPED_TRACE(recipe);
  const Patched folder(recipe, patch);
  std::vector<StoredTensor> tensors;
  for (const StoredTensor& tensor : Sample(recipe).tensors()) {
    if (!tensor.name.starts_with(kKeys) || tensor.name.ends_with("k_scale")) continue;
    if (!tensor.name.ends_with(".bias")) {
      tensors.push_back(rename(tensor, tensor.name.substr(std::strlen(kKeys) + 1)));
    }
  }
  const Checkpoint experts(folder.path(), Config::read(folder.path() / "config.json"), tensors, "");
  std::vector<float> values;
  for (const char* projection : {"gate_proj", "up_proj"}) {
    std::ranges::copy(experts.values({.name = fmt::format("{}.1.{}", kExperts, projection),
                                      .rows = 32,
                                      .cols = 192,
                                      .num_experts = 2,
                                      .is_transposed = is_transposed}),
                      std::back_inserter(values));
  }
  EXPECT_EQ(values, Checkpoint(Sample(recipe).folder()).values(kKeys, 64, 192));
  EXPECT_NO_THROW(experts.ledger.require_all_used(""));
}

TEST(Experts, GateAndUpMayBeOneModuleInAnyFormat) {
  for (const char* recipe : {"awq-gemm", "gptq-4-act-order", "gptq-3-asym", "ct-w4a16-asym",
                             "ct-nvfp4", "bnb-nf4", "bnb-int8", "modelopt-mxfp8"}) {
    expect_gate_and_up(recipe, false, [](StoredTensor tensor, const std::string& suffix) {
      tensor.name = "model.layers.0.moe.experts.1.gate_up_proj." + suffix;
      return tensor;
    });
  }
}

// Stacks a matrix as expert 1, after an all-zero expert 0. A tensor that is not 2-D is returned
// unchanged, and applies to both experts.
StoredTensor stacked(const std::string& name, const StoredTensor& tensor, bool is_transposed) {
  if (tensor.shape.size() != 2) return make_tensor(name, tensor.dtype, tensor.shape, tensor.bytes);
  const std::size_t rows = tensor.shape[0];
  const std::size_t cols = tensor.shape[1];
  const std::size_t size = size_of(tensor.dtype);
  std::vector<std::byte> bytes(2 * tensor.bytes.size());
  for (std::size_t i = 0; i < rows * cols; ++i) {
    const std::size_t place = rows * cols + (is_transposed ? i % cols * rows + i / cols : i);
    std::memcpy(&bytes[place * size], &tensor.bytes[i * size], size);
  }
  return make_tensor(name, tensor.dtype,
                     {2, tensor.shape[is_transposed ? 1 : 0], tensor.shape[is_transposed ? 0 : 1]},
                     bytes);
}

// Real tools' codes and scales, in the layouts that these producers' source code writes.
TEST(Experts, AreReadAsModelOptAndFbgemmAndScriptsFuseThem) {
  const auto fused = [](bool is_transposed, bool drops_weight) {
    return [=](const StoredTensor& tensor, std::string suffix) {
      const bool drops = suffix == "weight" || (drops_weight && suffix.starts_with("weight"));
      suffix = drops ? suffix.substr(std::strlen("weight")) : "_" + suffix;
      return stacked(fmt::format("{}.gate_up_proj{}", kExperts, suffix), tensor, is_transposed);
    };
  };
  expect_gate_and_up("modelopt-nvfp4", true, fused(true, false));
  expect_gate_and_up("modelopt-fp8-kv", true, fused(true, false));
  expect_gate_and_up("ct-fp8-dynamic", true, fused(true, true),
                     R"({"quant_method": "fbgemm_fp8"})");
  expect_gate_and_up("ct-w4a16", false, fused(false, true));
  EXPECT_THAT([&] { expect_gate_and_up("ct-w4a16", true, fused(true, true)); },
              throws_with<CheckpointError>("transposed", "one by one"));
}

TEST(RealTools, PerModuleSettingsMayUseAnotherClassesPrefix) {
  const std::vector<std::array<std::string, 2>> cases = {
      {"gptq-dynamic", R"({"dynamic": {"+:.*\\.k_proj": null,
          "+:model\\.language_model\\..*k_proj": {"bits": 8, "group_size": 32}}})"},
      {"auto-round-sym", R"({"extra_config": {"k_proj": null,
          "model.language_model.layers.0.self_attn.k_proj": {"bits": 8, "group_size": 32}}})"},
      {"ct-w4a16", R"({"config_groups": {"FP8": ["Linear"],
          "group_0": {"targets": ["re:model\\.language_model\\."]}}})"},
  };
  for (const auto& [recipe, patch] : cases) {
    SCOPED_TRACE(recipe);
    const Patched folder(recipe, patch);
    std::vector<StoredTensor> tensors = Sample(recipe).tensors();
    for (StoredTensor& tensor : tensors) tensor.name = "language_model." + tensor.name;
    const Config config =
        Config::parse(R"({"llm_config": )" + folder.read("config.json") + "}", "config.json");
    const Checkpoint wrapped(folder.path(), config, tensors, "");
    EXPECT_EQ(wrapped.values(std::string("language_model.") + kKeys, 64, 192),
              Checkpoint(Sample(recipe).folder()).values(kKeys, 64, 192));
  }
}

}  // namespace
}  // namespace graft::test
