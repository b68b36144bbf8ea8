// gpt-oss's experts as published: each row is cut into blocks of 32 E2M1 codes with an E8M0 scale.

#include "quant/codes.h"
#include "quant/float_forms.h"
#include "quant/format.h"
#include "quant/scales.h"

namespace graft {
namespace {

constexpr int kMxBlockSize = 32;

Form read_mxfp4_module(ModuleTensors& module) {
  module.expect_format("MXFP4");
  if (module.cols() % kMxBlockSize != 0) {
    module.fail("has inputs that do not fill blocks of 32. Check that config.json belongs to it.");
  }
  StoredTensor blocks =
      module.take("weight_blocks", {DType::kU8},
                  {module.rows(), module.cols() / kMxBlockSize, kMxBlockSize / 2});
  blocks.shape = {module.rows(), module.cols() / 2};
  CodebookForm form = e2m1_codes(blocks, module.rows(), module.cols());
  form.scales =
      take_block_scales(module, "scales", Block::group(kMxBlockSize), {DType::kU8, DType::kF8E8M0});
  return form;
}

}  // namespace

Format mxfp4_format(const FormatConfig& /*config*/) {
  return {.names = {"mxfp4"},
          .companions = {"weight_blocks"},
          .read = read_mxfp4_module,
          .rescaling = Format::Rescaling::kNever,
          .allows_rounding = true};
}

}  // namespace graft
