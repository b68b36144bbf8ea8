#pragma once

#include <optional>
#include <string>

#include "checkpoint/ledger.h"
#include "quant/weight_reader.h"

namespace graft {

// See WeightReader::read_kv_scales. If `for_fp8` is false, all the scales are skipped.
std::optional<KvScales> take_kv_scales(Ledger& ledger, const std::string& attention,
                                       int num_kv_heads, bool for_fp8);

// Tools also calibrate attention that has no KV cache: a tower's, or a layer's that shares another
// layer's keys. This marks every scale as skipped; take_kv_scales() then takes those in use.
void skip_kv_scales(Ledger& ledger);

}  // namespace graft
