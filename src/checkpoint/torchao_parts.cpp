#include "checkpoint/torchao_parts.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "base/text.h"
#include "checkpoint/module_names.h"

namespace graft {
namespace {

// The last two are the plain layouts of AffineQuantizedTensor, which older versions pickled.
constexpr std::array<std::string_view, 6> kTorchaoTypes = {
    "Float8Tensor",       "Int4Tensor",         "Int8Tensor", "IntxUnpackedToInt8Tensor",
    "PlainAQTTensorImpl", "Float8AQTTensorImpl"};

struct PartName {
  std::string_view attribute;
  std::string_view ending;
  std::string_view ending_in_int4;
};

constexpr std::array<PartName, 5> kPartNames = {{
    {"qdata", "", "_packed"},
    {"int_data", "", ""},
    {"float8_data", "", ""},
    {"scale", "_scale", "_scale"},
    {"zero_point", "_zero_point", "_offset"},
}};

}  // namespace

std::string TorchaoTensor::flattened_prefix() const {
  return fmt::format("{}._{}_", parent_of(weight), leaf_of(weight));
}

void TorchaoTensor::name_part(std::string_view attribute, StoredTensor& part) const {
  part.name = weight;
  if (std::ranges::count(kTorchaoTypes, type) == 0) {
    part.fail(fmt::format("is torchao's {}, a layout that graft does not read. Quantize the model "
                          "with the plain layout of an int4, int8 or FP8 config, or serve the "
                          "unquantized one with --quantization.",
                          printable(type)),
              Fault::kUnsupported);
  }
  if (attribute == "act_pre_scale") {
    part.fail(
        "has an 'act_pre_scale', with which torchao's AWQ and SmoothQuant scale a layer's inputs "
        "at "
        "run time. graft does not apply it. Quantize the model without those, or with a tool that "
        "folds such scales into the weights.",
        Fault::kUnsupported);
  }
  const auto* known = std::ranges::find(kPartNames, attribute, &PartName::attribute);
  constexpr std::string_view kOfInputs = "act_quant_";
  if (known != kPartNames.end()) {
    part.name += type == "Int4Tensor" ? known->ending_in_int4 : known->ending;
  } else if (attribute.starts_with(kOfInputs)) {
    const std::string owner =
        leaf_of(weight) == "weight" ? fmt::format("{}.", parent_of(weight)) : weight + "_";
    part.name = fmt::format("{}input_{}", owner, attribute.substr(kOfInputs.size()));
  } else {
    part.name += fmt::format("_{}", attribute);  // which no format takes
  }
}

}  // namespace graft
