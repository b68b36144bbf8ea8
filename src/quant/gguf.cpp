// GGUF's block types, which each tensor declares for itself.

#include "checkpoint/arrangement.h"
#include "quant/format.h"

namespace graft {
namespace {

Form read_gguf_module(ModuleTensors& module) {
  const StoredTensor& weight = module.take("weight", {DType::kU8});
  if (weight.blocks == nullptr) {
    module.fail("is not from a GGUF file, though the config's quant_method is gguf. Remove that.");
  }
  module.expect_format(std::string(weight.blocks->name));
  module.require_shape(weight, {module.rows(), module.cols()});
  return block_weight(weight, weight.arrangement ? weight.arrangement->column_order : Order()).form;
}

}  // namespace

Format gguf_format(const FormatConfig& config) {
  return {.names = {"gguf"},
          .read = read_gguf_module,
          .rescaling = Format::Rescaling::kNever,
          .allows_rounding = !config.main.find<bool>("has_blocks").value_or(true)};
}

}  // namespace graft
