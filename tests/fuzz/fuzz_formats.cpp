// Builds a sound module in some format, damages it a little, and reads it. Random files would
// almost never get past the checks of shapes.

#include <fmt/format.h>
#include <fuzzer/FuzzedDataProvider.h>

#include <cmath>
#include <cstdlib>

#include "graft/errors.h"
#include "quant/weight_reader.h"

namespace graft {
namespace {

using enum DType;

struct Sizes {
  std::int64_t rows, cols, bits, group;
};

struct Tensor {
  std::string suffix;
  DType dtype;
  Shape shape;
  std::string text;  // the contents, if they are not random
};

struct Module {
  std::string config;
  std::vector<Tensor> tensors;
  std::string flag;
};

std::string packed_ints(const Sizes& s, std::string_view method, std::string_view layout) {
  return fmt::format(
      R"({{"quant_method": "{}", "bits": {}, "group_size": {}, "sym": false, "format": "{}"}})",
      method, s.bits, s.group, layout);
}

std::string compressed_tensors(const Sizes& s, std::string_view more) {
  return fmt::format(R"({{"config_groups": {{"g": {{"targets": ["Linear"], "weights": {{
      "num_bits": {}, "group_size": {}, "block_structure": [{}, {}], {}}}}}}}}})",
                     s.bits, s.group, s.bits, s.group, more);
}

std::string quark(const Sizes& s, std::string_view dtype, std::string_view scheme, int axis) {
  return fmt::format(R"({{"quant_method": "quark", "export": {{}}, "global_quant_config": {{
      "weight": {{"dtype": "{}", "qscheme": "{}", "ch_axis": {}, "group_size": {}}}}}}})",
                     dtype, scheme, axis, s.group);
}

Module bitsandbytes(const Sizes& s, bool is_nested) {
  const std::int64_t num_blocks = ceil_div(s.rows * s.cols, s.group);
  const std::string state =
      fmt::format(R"({{"shape": [{}, {}], "blocksize": {}, "nested_offset": 1, "{}": {}}})", s.rows,
                  s.cols, s.group, is_nested ? "nested_blocksize" : "other", s.bits);
  Module module{R"({"load_in_4bit": true})",
                {{"weight.quant_state.bitsandbytes__nf4", kU8, {std::ssize(state)}, state},
                 {"weight", kU8, {ceil_div(s.rows * s.cols, 2), 1}},
                 {"weight.quant_map", kF32, {16}},
                 {"weight.absmax", is_nested ? kU8 : kF32, {num_blocks}}}};
  if (is_nested) {
    module.tensors.push_back({"weight.nested_quant_map", kF32, {256}});
    module.tensors.push_back({"weight.nested_absmax", kF32, {ceil_div(num_blocks, s.bits)}});
  }
  return module;
}

std::vector<Module> sound_modules(const Sizes& s, DType word) {
  const std::int64_t n = s.rows;
  const std::int64_t k = s.cols;
  const std::int64_t g = ceil_div(k, s.group);
  const auto words = [&](std::int64_t count, DType type = kI32) {
    return ceil_div(count * s.bits, static_cast<std::int64_t>(8 * size_of(type)));
  };
  const std::vector<Tensor> gptq = {{"qweight", word, {words(k, word), n}},
                                    {"qzeros", word, {g, words(n, word)}},
                                    {"scales", kF16, {g, n}},
                                    {"g_idx", kI32, {k}}};
  const std::vector<Tensor> plain = {{"weight", kBF16, {n, k}}};
  const Tensor group_scale = {"weight_scale", kBF16, {n, g}};
  const Tensor block_scale = {"weight_scale", kF32, {ceil_div(n, s.bits), g}};
  const Tensor fp8_scale = {"weight_scale", kF8E4M3, {n, g}};
  const Tensor fp8 = {"weight", kF8E4M3, {n, k}};
  const Tensor scale_by_group = {"weight_scale", kBF16, {g, n}};
  const std::string torchao = R"({"quant_method": "torchao"})";
  return {
      {packed_ints(s, "gptq", "gptq"), gptq},
      {packed_ints(s, "gptq", "gptq_v2"), gptq},
      {packed_ints(s, "auto-round", ""), gptq},
      {packed_ints(s, "awq", "gemm"),
       {{"qweight", kI32, {k, n / 8}}, {"qzeros", kI32, {g, n / 8}}, {"scales", kF16, {g, n}}}},
      {packed_ints(s, "awq", "gemv"),
       {{"qweight", kI32, {n, words(k)}},
        {"qzeros", kI32, {n, ceil_div(g, 8)}},
        {"scales", kF16, {n, round_up(g, 8)}}}},
      {compressed_tensors(s, R"("symmetric": false)"),
       {{"weight_packed", kI32, {n, words(k)}},
        {"weight_zero_point", kI32, {words(n), g}},
        {"weight_g_idx", kI32, {k}},
        group_scale}},
      {compressed_tensors(s, R"("symmetric": false, "strategy": "block")"),
       {{"weight", kI8, {n, k}}, {"weight_zero_point", kI8, block_scale.shape}, block_scale}},
      {compressed_tensors(s, R"("type": "float")"), {fp8, group_scale}},
      {compressed_tensors(s, R"("type": "float", "strategy": "tensor_group")"),
       {{"weight_packed", kU8, {n, ceil_div(k, 2)}},
        fp8_scale,
        {"weight_global_scale", kF32, {1}}}},
      {fmt::format(R"({{"quant_method": "fp8", "weight_block_size": [{}, {}]}})", s.bits, s.group),
       {fp8, block_scale}},
      {fmt::format(R"({{"quant_algo": "NVFP4", "group_size": {}}})", s.group),
       {{"weight", kU8, {n, ceil_div(k, 2)}}, fp8_scale, {"weight_scale_2", kF32, {}}}},
      {R"({"quant_algo": "MXFP8"})", {fp8, {"weight_scale", kU8, {n, ceil_div(k, 32)}}}},
      {R"({"load_in_8bit": true})",
       {{"weight", kI8, {n, k}}, {"SCB", kF32, {n}}, {"weight_format", kU8, {}}}},
      bitsandbytes(s, false),
      bitsandbytes(s, true),
      {"null", plain, "int8"},
      {"null", plain, "fp8_per_block"},
      {"null", plain, "bitsandbytes"},
      {"null", plain, "int4"},
      {quark(s, "int4", "per_group", 1),
       {{"weight", kI32, {k, ceil_div(n, 8)}},
        {"weight_zero_point", kI32, {g, ceil_div(n, 8)}},
        scale_by_group}},
      {quark(s, "uint4", "per_channel", 0),
       {{"weight", kI32, {n, ceil_div(k, 8)}},
        {"weight_zero_point", kI32, {ceil_div(n, 8)}},
        {"weight_scale", kF32, {n}}}},
      {quark(s, "int8", "per_group", 1),
       {{"weight", kI8, {k, n}}, {"weight_zero_point", kI8, {g, n}}, scale_by_group}},
      {quark(s, "fp4", "per_group", -1),
       {{"weight", kU8, {n, ceil_div(k, 2)}}, {"weight_scale", kU8, {n, g}}}},
      {torchao, {fp8, block_scale}},
      {torchao, {{"weight", kI8, {n, k}}, {"weight_zero_point", kI8, {n, g}}, group_scale}},
      {torchao,
       {{"weight_packed", kI8, {n, ceil_div(k, 2)}},
        {"weight_offset", kBF16, {g, n}},
        scale_by_group}},
  };
}

Sizes draw_sizes(FuzzedDataProvider& input) {
  const int group = input.ConsumeIntegralInRange(1, 70);
  return {input.ConsumeIntegralInRange(1, 40), input.ConsumeIntegralInRange(1, 140),
          input.ConsumeIntegralInRange(1, 8), group == 70 ? 0x7FFFFFFF : group};
}

// `other` is the same format at other sizes.
void damage(Module& module, const Module& other, FuzzedDataProvider& input) {
  const auto index = input.ConsumeIntegralInRange<std::size_t>(0, module.tensors.size() - 1);
  Tensor& tensor = module.tensors[index];
  switch (input.ConsumeIntegralInRange(0, 6)) {
    case 0:
      tensor.dtype = static_cast<DType>(input.ConsumeIntegralInRange(0, static_cast<int>(kF64)));
      break;
    case 1:
      tensor.shape.resize(input.ConsumeIntegralInRange(0, 3), 1);
      break;
    case 2:
      if (!tensor.shape.empty()) tensor.shape.back() = input.ConsumeIntegralInRange(0, 40);
      break;
    case 3:
      std::ranges::reverse(tensor.shape);
      break;
    case 4:
      tensor.suffix =
          input.PickValueInArray({"bias", "weight", "weight_shape", "scale", "k_scale"});
      break;
    case 5:
      tensor = other.tensors[index];
      break;
    default:
      module.config = other.config;
  }
}

// Each tensor has an allocation of its own, so that a read past its end is caught.
StoredTensor fill(const Tensor& tensor, FuzzedDataProvider& input) {
  std::size_t size = size_of(tensor.dtype);
  for (const std::int64_t extent : tensor.shape) size *= extent;
  const std::string pattern = tensor.text.empty() ? input.ConsumeRandomLengthString() : tensor.text;
  std::vector<std::byte> bytes(size);
  for (std::size_t i = 0; i < size && !pattern.empty(); ++i) {
    bytes[i] = static_cast<std::byte>(pattern[i % pattern.size()]);
  }
  const auto file = FileBytes::adopt("fuzz", std::move(bytes));
  return {"a.k_proj." + tensor.suffix, tensor.dtype, tensor.shape, file->bytes(), file};
}

void read_one(FuzzedDataProvider& input) {
  const Sizes sizes = draw_sizes(input);
  const DType word = input.PickValueInArray({kI32, kI8, kI16, kI64});
  const std::vector<Module> modules = sound_modules(sizes, word);
  const auto format = input.ConsumeIntegralInRange<std::size_t>(0, modules.size() - 1);
  Module module = modules[format];
  for (int count = input.ConsumeIntegralInRange(0, 3); count > 0; --count) {
    damage(module, sound_modules(draw_sizes(input), word)[format], input);
  }
  std::vector<StoredTensor> tensors;
  tensors.reserve(module.tensors.size());
  for (const Tensor& tensor : module.tensors) tensors.push_back(fill(tensor, input));

  Ledger ledger("fuzz", std::move(tensors));
  const auto config = Config::parse(R"({"quantization_config": )" + module.config + "}", "fuzz");
  const WeightReader reader({}, config, module.flag, ledger);
  (void)reader.read_kv_scales("a", 1);
  const CanonicalWeight weight =
      reader
          .read({"a.k_proj", ModuleSpec::Role::kLinear, static_cast<int>(sizes.rows),
                 static_cast<int>(sizes.cols)})
          .weight;
  std::vector<float> row(weight.cols);
  for (const int n : {0, weight.rows - 1}) {
    dequantize_row(weight, n, row);
    if (!std::ranges::all_of(row, [](float value) { return std::isfinite(value); })) std::abort();
  }
}

}  // namespace
}  // namespace graft

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  FuzzedDataProvider input(data, size);
  try {
    graft::read_one(input);
  } catch (const graft::CheckpointError&) {
  }
  return 0;
}
