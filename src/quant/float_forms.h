#pragma once

#include <string_view>

#include "quant/canonical.h"
#include "quant/module_tensors.h"

// The FP8 and FP4 weight tensors, which every producer lays out alike.

namespace graft {

// Takes `weight`, E4M3 [rows, cols].
Codes take_fp8_codes(ModuleTensors& module);

// Takes E2M1 codes, [rows, cols / 2] bytes with the even column in the low half, and leaves the
// scales to the caller.
CodebookForm take_e2m1_codes(ModuleTensors& module, std::string_view suffix);

}  // namespace graft
