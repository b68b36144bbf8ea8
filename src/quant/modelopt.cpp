// NVIDIA's Model Optimizer. Dequantization multiplies by every scale, including the global one.

#include <array>
#include <set>

#include "quant/float_forms.h"
#include "quant/format.h"
#include "quant/scales.h"

namespace graft {
namespace {

enum class Layout { kFp8, kFp8Channel, kFp8Block, kMxfp8, kNvfp4 };

constexpr std::array<std::pair<std::string_view, Layout>, 6> kAlgorithms = {{
    {"fp8", Layout::kFp8},
    {"fp8_per_channel_per_token", Layout::kFp8Channel},
    {"fp8_pb_wo", Layout::kFp8Block},
    {"mxfp8", Layout::kMxfp8},
    {"nvfp4", Layout::kNvfp4},
    {"w4a16_nvfp4", Layout::kNvfp4},
}};

struct ModelOptConfig {
  std::set<Layout> layouts;
  Block nvfp4_group = Block::group(16);

  void add(const Config& entry) {
    const std::string name = lower_case_value(entry, "quant_algo");
    const auto* found = std::ranges::find(kAlgorithms, name, [](auto& each) { return each.first; });
    if (found == kAlgorithms.end()) {
      refuse(entry, "quant_algo",
             "is not a ModelOpt algorithm that graft reads (FP8, FP8_PER_CHANNEL_PER_TOKEN, "
             "FP8_PB_WO, MXFP8, NVFP4 or W4A16_NVFP4)");
    }
    layouts.insert(found->second);
    if (found->second == Layout::kNvfp4) {
      nvfp4_group = find_group(entry, "group_size").value_or(nvfp4_group);
    }
  }
};

// In a mixed checkpoint, the type and shape of a module's scale tell the layouts apart.
Layout layout_by_tensors(const ModuleTensors& module) {
  const StoredTensor* scale = module.find("weight_scale");
  if (scale == nullptr) return module.find("weight_scale_2") ? Layout::kNvfp4 : Layout::kFp8;
  if (scale->dtype == DType::kF8E4M3) return Layout::kNvfp4;
  if (!is_plain_float(scale->dtype)) return Layout::kMxfp8;
  if (scale->shape.size() == 4) return Layout::kFp8Block;
  return scale->num_elements() == 1 ? Layout::kFp8 : Layout::kFp8Channel;
}

Form read_modelopt_module(ModuleTensors& module, const ModelOptConfig& config) {
  if (config.layouts.empty()) {
    module.fail(
        "is quantized, but the config's 'quant_algo' names no algorithm. Check that the config "
        "belongs to these weights.");
  }
  const Layout found = layout_by_tensors(module);
  const Layout layout = config.layouts.contains(found) ? found : *config.layouts.begin();
  if (layout == Layout::kNvfp4) {
    module.expect_format("ModelOpt NVFP4, " + config.nvfp4_group.describe());
    CodebookForm form = take_e2m1_codes(module, "weight");
    form.scales = take_block_scales(module, "weight_scale", config.nvfp4_group, {DType::kF8E4M3});
    form.tensor_scale = take_tensor_scale(module, "weight_scale_2");
    return form;
  }
  if (layout == Layout::kMxfp8) {
    module.expect_format("ModelOpt MXFP8");
    return Fp8Form{
        take_fp8_codes(module),
        take_block_scales(module, "weight_scale", Block::group(32), {DType::kU8, DType::kF8E8M0})};
  }
  const Block block = layout == Layout::kFp8          ? Block::tensor()
                      : layout == Layout::kFp8Channel ? Block::channel()
                                                      : Block{128, 128};
  module.expect_format("ModelOpt FP8, " + block.describe());
  return Fp8Form{take_fp8_codes(module), take_block_scales(module, "weight_scale", block)};
}

// The side file nests its settings, and config.json may leave them to the side file.
Config settings_of(const FormatConfig& config) {
  const bool is_complete = config.main.contains("quant_algo") || config.main.has("quantization");
  const Config& source = is_complete || !config.side ? config.main : *config.side;
  return source.child("quantization").value_or(source);
}

bool has_fp8_kv_scales(const Config& settings) {
  if (settings.is_object("kv_cache_scheme")) {
    const Config scheme = *settings.child("kv_cache_scheme");
    return scheme.find<int>("num_bits") == 8 && lower_case_value(scheme, "type") == "float";
  }
  const auto key = settings.has("kv_cache_scheme") ? "kv_cache_scheme" : "kv_cache_quant_algo";
  return lower_case_value(settings, key, "fp8") == "fp8";
}

}  // namespace

Format modelopt_format(const FormatConfig& config) {
  const Config settings = settings_of(config);
  ModelOptConfig modelopt;
  if (lower_case_value(settings, "quant_algo") == "mixed_precision") {
    const auto layers = settings.child("quantized_layers");
    if (!layers) settings.fail("quantized_layers", "is missing. Download the file again.");
    for (const auto& [name, entry] : layers->children()) modelopt.add(entry);
  } else if (settings.has("quant_algo")) {
    modelopt.add(settings);
  }
  std::vector<std::string_view> names = {"modelopt"};
  if (modelopt.layouts.contains(Layout::kNvfp4)) names.emplace_back("modelopt_fp4");
  if (modelopt.layouts.contains(Layout::kMxfp8)) names.emplace_back("modelopt_mxfp8");
  return {names,
          {"weight_scale", "weight_scale_2"},
          [modelopt](ModuleTensors& module) { return read_modelopt_module(module, modelopt); },
          has_fp8_kv_scales(settings)};
}

}  // namespace graft
