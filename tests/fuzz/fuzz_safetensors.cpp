#include <cstdint>

#include "checkpoint/ledger.h"
#include "checkpoint/safetensors.h"
#include "graft/errors.h"
#include "quant/canonical.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace graft;
  const auto bytes = std::as_bytes(std::span(data, size));
  try {
    Ledger ledger("fuzz", read_safetensors(FileBytes::adopt("fuzz", {bytes.begin(), bytes.end()})));
    for (const StoredTensor* tensor : ledger.with_prefix("")) {
      (void)tensor->to_floats();
      if (tensor->shape.size() != 2 || !is_plain_float(tensor->dtype)) continue;
      // Trusts the shape, where to_floats() trusts the byte count.
      const CanonicalWeight weight = dense_weight(ledger.take(tensor->name));
      std::vector<float> row(weight.cols);
      dequantize_row(weight, weight.rows - 1, row);
    }
    ledger.require_all_used("");
  } catch (const CheckpointError&) {
  }
  return 0;
}
