#pragma once

#include <string_view>

#include "quant/canonical.h"
#include "quant/module_tensors.h"

// The FP8 and FP4 weight tensors, which every producer lays out alike.

namespace graft {

// Takes `weight`, E4M3 [rows, cols].
Codes take_fp8_codes(ModuleTensors& module);

// E2M1 codes, [rows, cols / 2] bytes with the even column in the low half. These leave the scales
// to the caller.
CodebookForm e2m1_codes(const StoredTensor& tensor, int rows, int cols);
CodebookForm take_e2m1_codes(ModuleTensors& module, std::string_view suffix);

}  // namespace graft
