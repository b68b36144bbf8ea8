// The "fp8" and "fbgemm_fp8" methods of transformers and vLLM: W = E4M3(weight) * scale, also where
// the scale is called weight_scale_inv. Only GPTQModel, under the same names, divides by it.

#include "quant/float_forms.h"
#include "quant/format.h"
#include "quant/scales.h"

namespace graft {
namespace {

constexpr Block kUsualBlock = {128, 128};

struct Fp8Config {
  std::optional<Block> block;
  bool has_fp4_modules = false;
  bool scales_divide = false;
};

std::string_view scale_name(const ModuleTensors& module, const Fp8Config& config) {
  for (const std::string_view name : {"weight_scale_inv", "weight_scale", "scale"}) {
    if (module.find(name)) return name;
  }
  const bool is_inv = config.scales_divide || (config.block && config.block->rows > 1);
  return is_inv ? "weight_scale_inv" : "weight_scale";
}

// Libraries disagree on the default for weight_block_size, so infer it from the scale's shape.
Block block_by_shape(const ModuleTensors& module, const StoredTensor* scale) {
  if (scale == nullptr || scale->num_elements() == 1) return Block::tensor();
  return scale->num_elements() == product(module.rows()) ? Block::channel() : kUsualBlock;
}

GroupScales take_fp8_scales(ModuleTensors& module, std::string_view name, Block block) {
  return take_block_scales(module, name, block,
                           {DType::kF32, DType::kBF16, DType::kF16, DType::kF8E8M0, DType::kU8});
}

Form read_fp8_module(ModuleTensors& module, const Fp8Config& config) {
  const std::string_view name = scale_name(module, config);
  const StoredTensor* weight = module.find("weight");
  if (config.has_fp4_modules && weight != nullptr && weight->dtype != DType::kF8E4M3) {
    module.expect_format("MXFP4");
    CodebookForm form = take_e2m1_codes(module, "weight");
    form.scales = take_fp8_scales(module, name, Block::group(32));
    return form;
  }
  const Block block = config.block.value_or(block_by_shape(module, module.find(name)));
  module.expect_format("FP8, " + block.describe());
  Fp8Form form{take_fp8_codes(module), take_fp8_scales(module, name, block)};
  if (config.scales_divide) {
    for (float& scale : form.scales.values) scale = 1 / scale;
  }
  return form;
}

bool scales_divide(const Config& config) {
  const std::string semantics = lower_case_value(config, "weight_scale_semantics");
  if (!semantics.empty() && semantics != "inverse") {
    refuse(config, "weight_scale_semantics", "is not a meaning that graft knows (inverse)");
  }
  return !semantics.empty();
}

}  // namespace

Format fp8_format(const FormatConfig& config) {
  const Config& main = config.main;
  if (!lower_case_value(main, "fmt", "e4m3").starts_with("e4m3")) {
    refuse(main, "fmt", "is not the kind of FP8 that graft reads weights in (e4m3)");
  }
  const bool is_fbgemm = lower_case_value(main, "quant_method") == "fbgemm_fp8";
  const Fp8Config fp8{is_fbgemm ? Block::channel() : find_block(main, "weight_block_size"),
                      lower_case_value(main, "expert_dtype") == "fp4" ||
                          lower_case_value(main, "store_dtype") == "mxfp4",
                      scales_divide(main)};
  return {.names = {is_fbgemm ? "fbgemm_fp8" : "fp8"},
          .companions = {"weight_scale", "weight_scale_inv", "scale"},
          .read = [fp8](ModuleTensors& module) { return read_fp8_module(module, fp8); },
          .rescaling = Format::Rescaling::kNever};
}

}  // namespace graft
