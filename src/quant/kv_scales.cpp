#include "quant/kv_scales.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "checkpoint/module_names.h"

namespace graft {
namespace {

// Every name that some tool gives to the scale of `part`, which is 'q', 'k' or 'v'.
std::vector<std::string> scale_names(const std::string& attention, char part) {
  std::vector<std::string> names = {fmt::format("{}.{}_scale", attention, part),
                                    fmt::format("{}.attn.{}_scale", attention, part),
                                    fmt::format("{0}.{1}_proj.{1}_scale", attention, part),
                                    fmt::format("{}.qkv_proj.{}_scale", attention, part),
                                    fmt::format("{}.{}_proj.output_scale", attention, part)};
  if (part != 'q') names.push_back(attention + ".kv_scale");
  return names;
}

const StoredTensor* take_first(Ledger& ledger, const std::vector<std::string>& names) {
  const StoredTensor* first = nullptr;
  for (const std::string& name : names) {
    if (first == nullptr) first = ledger.take_if_present(name);
    ledger.skip(name, "another tensor holds the same KV cache scale");
  }
  return first;
}

std::vector<float> values_of(const StoredTensor& tensor, int num_kv_heads) {
  tensor.require_dtype({DType::kF32, DType::kBF16, DType::kF16});
  if (tensor.num_elements() != 1 && tensor.num_elements() != product(num_kv_heads)) {
    tensor.fail(fmt::format(
        "has shape {}, but one scale, or one for each of {} KV heads, is expected. Check that "
        "config.json belongs to these weights.",
        format_shape(tensor.shape), num_kv_heads));
  }
  if (!tensor.has_values) return {1};
  std::vector<float> values = tensor.to_floats();
  if (std::ranges::min(values) < std::numeric_limits<float>::min()) {
    tensor.fail(
        "holds a scale that is not positive. The calibration that wrote it failed; quantize the "
        "model again, or use another copy.");
  }
  return values;
}

}  // namespace

std::optional<KvScales> take_kv_scales(Ledger& ledger, const std::string& attention,
                                       int num_kv_heads, bool for_fp8) {
  const auto skip_all = [&](const std::vector<std::string>& names, std::string_view reason) {
    for (const std::string& name : names) ledger.skip(name, reason);
  };
  constexpr std::string_view kUnquantized = "queries and attention weights are not quantized";
  skip_all(scale_names(attention, 'q'), kUnquantized);
  skip_all({attention + ".prob_scale", attention + ".prob_output_scale"}, kUnquantized);
  skip_all({attention + ".q_zero_point", attention + ".k_zero_point", attention + ".v_zero_point",
            attention + ".k_proj.k_bias", attention + ".v_proj.v_bias"},
           "the KV cache stores no offsets");
  // Scales calibrated with an offset (k_bias) do not cover the range of the uncentered values.
  if (!for_fp8 || ledger.find(attention + ".k_proj.k_bias") != nullptr) {
    for (const char part : {'k', 'v'}) {
      skip_all(scale_names(attention, part), "it is for another kind of KV cache");
    }
    return std::nullopt;
  }

  const StoredTensor* key = take_first(ledger, scale_names(attention, 'k'));
  const StoredTensor* value = take_first(ledger, scale_names(attention, 'v'));
  if (key == nullptr && value == nullptr) return std::nullopt;
  if (key == nullptr || value == nullptr) {
    (key ? key : value)
        ->fail(fmt::format("has no '{}_scale' beside it. Check that every file is there.",
                           key ? 'v' : 'k'));
  }
  return KvScales{values_of(*key, num_kv_heads), values_of(*value, num_kv_heads)};
}

void skip_kv_scales(Ledger& ledger) {
  for (const StoredTensor* tensor : ledger.with_prefix("")) {
    const std::string_view leaf = leaf_of(tensor->name);
    if (leaf == "q_scale" || leaf == "k_scale" || leaf == "v_scale") {
      ledger.skip(tensor->name, "its layer keeps no KV cache");
    }
  }
}

}  // namespace graft
