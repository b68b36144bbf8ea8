// AMD's Quark, as it exports to Hugging Face's layout. Integers give W = (code - zero) * scale, and
// floats W = value * scale. Grouped integers are stored transposed, with their scales and zeros.

#include <fmt/format.h>
#include <fnmatch.h>

#include <array>
#include <nlohmann/json.hpp>

#include "checkpoint/module_names.h"
#include "quant/codes.h"
#include "quant/float_forms.h"
#include "quant/format.h"
#include "quant/nibble_words.h"
#include "quant/scales.h"

namespace graft {
namespace {

struct QuarkType {
  enum class Kind : std::uint8_t { kSigned, kUnsigned, kFloat };

  std::string_view name;
  Kind kind;
  int bits;
};

constexpr std::array<QuarkType, 6> kQuarkTypes = {{
    {"int4", QuarkType::Kind::kSigned, 4},
    {"uint4", QuarkType::Kind::kUnsigned, 4},
    {"int8", QuarkType::Kind::kSigned, 8},
    {"uint8", QuarkType::Kind::kUnsigned, 8},
    {"fp4", QuarkType::Kind::kFloat, 4},
    {"fp8_e4m3", QuarkType::Kind::kFloat, 8},
}};

struct QuarkScheme {
  QuarkType type;
  Block block;
  bool is_grouped = false;

  [[nodiscard]] bool is_signed() const { return type.kind == QuarkType::Kind::kSigned; }
};

// The objects of a list, or the one object that stands for a list of one.
std::vector<Config> objects_in(const Config& config, const std::string& key) {
  if (config.is_blank(key)) return {};
  const Json& value = config.json()[key];
  if (!value.is_array()) return {config.child(key).value()};
  std::vector<Config> objects;
  for (const Json& item : value) objects.push_back(Config::parse(item.dump(), config.where(key)));
  return objects;
}

Block read_quark_block(const Config& weight) {
  const std::string scheme = lower_case_value(weight, "qscheme");
  if (scheme == "per_tensor") return Block::tensor();
  const std::optional<int> axis = weight.find<int>("ch_axis");
  std::optional<Block> block;
  if (scheme == "per_channel" && (axis == 0 || axis == -2)) block = Block::channel();
  if (scheme == "per_group" && (axis == 1 || axis == -1)) block = find_group(weight, "group_size");
  if (scheme == "per_block") block = find_block(weight, "block_size");
  if (block) return block.value();
  refuse(weight, "qscheme",
         "with this 'ch_axis' and size gives no scale for a tensor, an output, a group of inputs "
         "or a block");
}

QuarkScheme read_quark_stage(const Config& weight) {
  const auto* type =
      std::ranges::find(kQuarkTypes, lower_case_value(weight, "dtype"), &QuarkType::name);
  if (type == kQuarkTypes.end()) {
    refuse(weight, "dtype",
           "is not a type of Quark's that graft reads (int4, uint4, int8, uint8, fp8_e4m3 or fp4)");
  }
  if (lower_case_value(weight, "scale_format") == "e5m3") {
    refuse(weight, "scale_format", "is not a type of scale that graft reads");
  }
  if (lower_case_value(weight, "zero_point_type") == "float32") {
    refuse(weight, "zero_point_type", "means zero points that are not integers");
  }
  refuse_if_set(weight, "is_dynamic", "means that the weights were saved unrounded");
  return {*type, read_quark_block(weight), lower_case_value(weight, "qscheme") == "per_group"};
}

// Nothing if the entry leaves weights as they are.
std::optional<QuarkScheme> read_quark_scheme(const Config& layer) {
  refuse_if_set(layer, "bias", "means quantized biases, and graft reads only plain ones");
  const std::vector<Config> stages = objects_in(layer, "weight");
  if (stages.empty()) return std::nullopt;
  if (stages.size() > 1) {
    refuse(layer, "weight", "as a list means rounding in stages, as for NVFP4");
  }
  return read_quark_stage(stages.front());
}

// The first shell pattern to match a module wins, then the entry for linear layers, then the rest.
class QuarkSchemes {
 public:
  explicit QuarkSchemes(const Config& config) {
    if (const auto layers = config.child("layer_quant_config")) {
      for (const auto& [pattern, layer] : layers->children()) {
        overrides_.emplace_back(pattern, read_quark_scheme(layer));
      }
    }
    const auto by_type = config.child("layer_type_quant_config");
    const auto rest = by_type && by_type->has("Linear") ? by_type->child("Linear")
                                                        : config.child("global_quant_config");
    if (!rest) config.fail("global_quant_config", "is missing. Download the file again.");
    default_ = read_quark_scheme(rest.value());
  }

  [[nodiscard]] const std::optional<QuarkScheme>& of(std::string_view module) const {
    for (const std::string& name : spellings_of(module)) {
      for (const auto& [pattern, scheme] : overrides_) {
        if (fnmatch(pattern.c_str(), name.c_str(), FNM_NOESCAPE) == 0) return scheme;
      }
    }
    return default_;
  }

 private:
  std::vector<std::pair<std::string, std::optional<QuarkScheme>>> overrides_;
  std::optional<QuarkScheme> default_;
};

Form read_quark_floats(ModuleTensors& module, const QuarkScheme& scheme) {
  GroupScales scales =
      take_block_scales(module, "weight_scale", scheme.block,
                        {DType::kF32, DType::kBF16, DType::kF16, DType::kU8, DType::kF8E8M0});
  if (scheme.type.bits == 8) return Fp8Form{take_fp8_codes(module), std::move(scales)};
  CodebookForm form = take_e2m1_codes(module, "weight");
  form.scales = std::move(scales);
  return form;
}

// Takes the integers of a tensor with `shape`, whose last extent counts values and not words.
const StoredTensor& take_quark_ints(ModuleTensors& module, std::string_view suffix,
                                    const QuarkScheme& scheme, Shape shape) {
  if (scheme.type.bits == 8) {
    return module.take(suffix, {scheme.is_signed() ? DType::kI8 : DType::kU8}, shape);
  }
  if (!shape.empty()) shape.back() = ceil_div(shape.back(), 8);
  return module.take(suffix, {DType::kI32}, shape);
}

Codes quark_byte_codes(const StoredTensor& weight, const QuarkScheme& scheme, int rows, int cols) {
  if (!scheme.is_grouped) {
    return scheme.is_signed() ? codes_of_signed_bytes(weight, rows, cols)
                              : codes_of({weight, 8, BitStreams::Along::kRows}, rows, cols);
  }
  const std::uint8_t offset = scheme.is_signed() ? kSignedOffset : 0;
  constexpr int kTileCols = 64;  // keeps both sides of the transposition in cache
  CodeBuffer buffer(rows, cols, 8);
  for (int first = 0; first < cols; first += kTileCols) {
    for (int n = 0; n < rows; ++n) {
      for (int k = first; k < std::min(first + kTileCols, cols); ++k) {
        buffer.row(n)[k] =
            std::to_integer<std::uint8_t>(weight.bytes[product(k, rows) + n]) ^ offset;
      }
    }
  }
  weight.release();
  return buffer.codes();
}

// [groups, rows], from a tensor that has that order but may pad its rows, or holds a single value.
std::vector<std::uint8_t> quark_zeros(const NibbleWords& stored, int bits, int groups, int rows) {
  std::vector<std::uint8_t> values;
  if (bits == 4) {
    values = stored.unpack();
  } else {
    for (const std::byte value : stored.tensor.bytes) {
      values.push_back(std::to_integer<std::uint8_t>(value) ^
                       (stored.is_signed ? kSignedOffset : 0));
    }
  }
  std::vector<std::uint8_t> zeros(product(groups, rows), values.front());
  for (int group = 0; group < groups && !stored.tensor.shape.empty(); ++group) {
    std::copy_n(&values[group * (values.size() / groups)], rows, &zeros[product(group, rows)]);
  }
  return zeros;
}

AffineIntForm read_quark_ints(ModuleTensors& module, const QuarkScheme& scheme,
                              NibbleWords::Order order) {
  const int rows = module.rows();
  const int cols = module.cols();
  const int groups = ceil_div(cols, scheme.block.cols);
  const Shape grid = scheme.is_grouped        ? Shape{groups, rows}
                     : scheme.block.rows == 1 ? Shape{rows}
                                              : Shape{};
  if (!scheme.is_grouped && scheme.block.cols != Block::kAll) {
    module.fail("has integers in blocks, which graft reads only in FP8. Use another copy.",
                Fault::kUnsupported);
  }
  const Shape shape = scheme.is_grouped ? Shape{cols, rows} : Shape{rows, cols};
  const NibbleWords weight{take_quark_ints(module, "weight", scheme, shape), order,
                           scheme.is_signed()};
  const NibbleWords zeros{take_quark_ints(module, "weight_zero_point", scheme, grid), order,
                          scheme.is_signed()};
  AffineIntForm form;
  if (scheme.is_grouped) {
    const auto& scales =
        module.take("weight_scale", {DType::kF32, DType::kBF16, DType::kF16}, grid);
    form.scales = {std::min(scheme.block.cols, cols), {}, read_scales(scales)};
  } else {
    form.scales = take_block_scales(module, "weight_scale", scheme.block);
  }
  if (!weight.tensor.has_values) return {};
  form.zeros = quark_zeros(zeros, scheme.type.bits, groups, rows);
  form.codes = scheme.type.bits == 8 ? quark_byte_codes(weight.tensor, scheme, rows, cols)
               : scheme.is_grouped   ? weight.codes_packed_by_output()
                                     : weight.codes_packed_by_input();
  return form;
}

Form read_quark_module(ModuleTensors& module, const QuarkSchemes& schemes,
                       NibbleWords::Order order) {
  const std::optional<QuarkScheme>& found = schemes.of(module.spec().name);
  if (!found) {
    module.fail(
        "is quantized, but its entry in the config has no 'weight'. Check that the config belongs "
        "to these weights.");
  }
  const QuarkScheme& scheme = found.value();
  module.expect_format(fmt::format("Quark {}, {}", scheme.type.name, scheme.block.describe()));
  if (scheme.type.kind == QuarkType::Kind::kFloat) return read_quark_floats(module, scheme);
  return read_quark_ints(module, scheme, order);
}

NibbleWords::Order read_quark_order(const Config& config) {
  const auto saved = config.child("export");
  if (!saved) {
    config.fail("export",
                "is missing, as it is in Quark's earliest exports, which graft does not read. "
                "Export the model again.",
                Fault::kUnsupported);
  }
  if (lower_case_value(*saved, "weight_format", "real_quantized") != "real_quantized") {
    refuse(*saved, "weight_format", "means that the weights were not packed");
  }
  const std::string method = lower_case_value(*saved, "pack_method", "reorder");
  if (method != "order" && method != "reorder") {
    refuse(*saved, "pack_method", "is neither 'order' nor 'reorder'");
  }
  return method == "order" ? NibbleWords::Order::kNatural : NibbleWords::Order::kEvensFirst;
}

// Refuses the algorithms that change what a layer computes.
Format::Rescaling read_quark_algorithms(const Config& config) {
  auto rescaling = Format::Rescaling::kPossible;
  for (const Config& algorithm : objects_in(config, "algo_config")) {
    const std::string name = lower_case_value(algorithm, "name");
    if (name == "awq") rescaling = Format::Rescaling::kAwq;
    if (name != "rotation" && name != "quarot") continue;
    for (const char* key : {"online_r1_rotation", "online-had", "online_had", "r3", "r4"}) {
      refuse_if_set(algorithm, key, "means a rotation that graft does not apply");
    }
  }
  return rescaling;
}

// The KV cache's scales are those of the outputs of k_proj and v_proj.
bool has_fp8_outputs(const Config& config) {
  for (const char* key : {"kv_cache_quant_config", "layer_quant_config"}) {
    const auto layers = config.child(key);
    if (!layers) continue;
    for (const auto& [pattern, layer] : layers->children()) {
      if (!layer.is_object("output_tensors")) continue;
      return lower_case_value(layer.child("output_tensors").value(), "dtype") == "fp8_e4m3";
    }
  }
  return false;
}

}  // namespace

Format quark_format(const FormatConfig& config) {
  const NibbleWords::Order order = read_quark_order(config.main);
  return {.names = {"quark"},
          .companions = {"weight_scale", "weight_zero_point"},
          .read = [schemes = QuarkSchemes(config.main), order](
                      ModuleTensors& module) { return read_quark_module(module, schemes, order); },
          .has_fp8_kv_scales = has_fp8_outputs(config.main),
          .rescaling = read_quark_algorithms(config.main)};
}

}  // namespace graft
