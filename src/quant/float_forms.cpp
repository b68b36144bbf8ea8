#include "quant/float_forms.h"

#include "quant/codes.h"

namespace graft {

Codes take_fp8_codes(ModuleTensors& module) {
  const StoredTensor& weight =
      module.take("weight", {DType::kF8E4M3}, {module.rows(), module.cols()});
  weight.require_finite();
  return codes_of({weight, 8, BitStreams::Along::kRows}, module.rows(), module.cols());
}

CodebookForm e2m1_codes(const StoredTensor& tensor, int rows, int cols) {
  return {.codes = codes_of({tensor, 4, BitStreams::Along::kRows}, rows, cols),
          .table = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6, -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6}};
}

CodebookForm take_e2m1_codes(ModuleTensors& module, std::string_view suffix) {
  const StoredTensor& weight =
      module.take(suffix, {DType::kU8, DType::kI8}, {module.rows(), ceil_div(module.cols(), 2)});
  return e2m1_codes(weight, module.rows(), module.cols());
}

}  // namespace graft
