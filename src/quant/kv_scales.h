#pragma once

#include <optional>
#include <string>

#include "checkpoint/ledger.h"
#include "quant/weight_reader.h"

namespace graft {

// See WeightReader::read_kv_scales. Scales that are not `for_fp8` are skipped.
std::optional<KvScales> take_kv_scales(Ledger& ledger, const std::string& attention,
                                       int num_kv_heads, bool for_fp8);

// Tools also calibrate attention that keeps no cache: a vision tower's, or a layer's that borrows
// its keys. This skips every such scale, until take_kv_scales() takes it.
void skip_kv_scales(Ledger& ledger);

}  // namespace graft
