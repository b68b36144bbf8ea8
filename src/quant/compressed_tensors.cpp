// compressed-tensors, as llm-compressor writes it: W = (q - zero) * scale / global scale, with q
// and zero signed.

#include <fmt/format.h>

#include "quant/codes.h"
#include "quant/compressed_tensors_config.h"
#include "quant/float_forms.h"
#include "quant/format.h"

namespace graft {
namespace {

std::string describe(const WeightScheme& scheme) {
  return fmt::format("compressed-tensors {}{}, {}", scheme.is_float ? "FP" : "INT", scheme.bits,
                     scheme.block.describe());
}

// A stream of `count` fields that lies along dimension `axis`. Older files pad each word.
BitStreams streams_of(const ModuleTensors& module, const StoredTensor& tensor, int bits, int axis,
                      int count, std::int64_t num_streams) {
  const auto shape = [&](std::int64_t words) {
    return axis == 1 ? Shape{num_streams, words} : Shape{words, num_streams};
  };
  const auto along = axis == 1 ? BitStreams::Along::kRows : BitStreams::Along::kColumns;
  const Shape dense = shape(num_words(count, bits));
  const bool is_padded = tensor.shape != dense && tensor.shape == shape(ceil_div(count, 32 / bits));
  if (!is_padded) module.require_shape(tensor, dense);
  return {tensor, bits, along, is_padded};
}

Codes take_packed_codes(ModuleTensors& module, int bits) {
  const StoredTensor& packed = module.take("weight_packed", {DType::kI32});
  return codes_of(streams_of(module, packed, bits, 1, module.cols(), module.rows()), module.rows(),
                  module.cols());
}

// One signed value to a byte, however few bits it has.
Codes take_unpacked_codes(ModuleTensors& module, int bits) {
  const int rows = module.rows();
  const int cols = module.cols();
  const StoredTensor& weight = module.take("weight", {DType::kI8}, {rows, cols});
  if (!weight.has_values) return {};
  if (bits == 8) return codes_of_signed_bytes(weight, rows, cols);
  CodeBuffer buffer(rows, cols, bits <= 4 ? 4 : 8);
  std::vector<std::uint8_t> codes(cols);
  unsigned all_bits = 0;
  for (int n = 0; n < rows; ++n) {
    std::ranges::transform(weight.bytes.subspan(product(n, cols), cols), codes.begin(),
                           [offset = 1 << (bits - 1)](std::byte value) {
                             return static_cast<std::uint8_t>(std::to_integer<int>(value) + offset);
                           });
    for (const std::uint8_t code : codes) all_bits |= code;
    buffer.set_row(n, codes);
  }
  if (all_bits >> bits != 0) {
    weight.fail(
        fmt::format(
            "holds values that do not fit {} bits. Check that 'num_bits' in the config belongs to "
            "these weights.",
            bits),
        Fault::kConfigMismatch);
  }
  weight.release();
  return buffer.codes();
}

// Packed zero points are bit streams along the outputs, already offset to unsigned like the codes.
std::vector<std::uint8_t> unpack_zeros(const ModuleTensors& module, const StoredTensor& tensor,
                                       const WeightScheme& scheme) {
  const int rows = module.rows();
  const int num_groups = ceil_div(module.cols(), scheme.block.cols);
  const BitStreams streams = streams_of(module, tensor, scheme.bits, 0, rows, num_groups);
  if (!tensor.has_values) return {};
  std::vector<std::uint8_t> zeros(product(num_groups, rows));
  for (int group = 0; group < num_groups; ++group) {
    streams.unpack(group, std::span(zeros).subspan(product(group, rows), rows));
  }
  return zeros;
}

std::vector<std::uint8_t> take_zeros(ModuleTensors& module, const WeightScheme& scheme) {
  const StoredTensor& tensor = module.take("weight_zero_point", {DType::kI32, DType::kI8});
  if (tensor.dtype == DType::kI32) return unpack_zeros(module, tensor, scheme);
  require_grid(module, tensor, scheme.block);
  if (!tensor.has_values) return {};
  std::vector<std::uint8_t> zeros;
  for (const std::byte value : tensor.bytes) {
    const int zero = std::to_integer<std::int8_t>(value) + (1 << (scheme.bits - 1));
    if (zero < 0 || zero >= 1 << scheme.bits) {
      tensor.fail(fmt::format("holds a value that does not fit {} bits. Check that 'num_bits' in "
                              "the config belongs to "
                              "these weights.",
                              scheme.bits),
                  Fault::kConfigMismatch);
    }
    zeros.push_back(static_cast<std::uint8_t>(zero));
  }
  return spread_over_rows(zeros, scheme.block, module.rows(), module.cols());
}

// Older versions saved zero points of 0 for symmetric weights too.
void skip_symmetric_zeros(ModuleTensors& module) {
  const StoredTensor* zeros = module.find("weight_zero_point");
  if (zeros == nullptr) return;
  if (zeros->has_values &&
      !std::ranges::all_of(zeros->bytes, [](std::byte value) { return value == std::byte{0}; })) {
    zeros->fail(
        "holds zero points, but the config says that the weights are symmetric. Check that "
        "'symmetric' in the config belongs to these weights.",
        Fault::kConfigMismatch);
  }
  module.skip("weight_zero_point", "symmetric weights need no zero points");
}

void take_group_index(ModuleTensors& module, const WeightScheme& scheme, GroupScales& scales) {
  if (!scheme.has_group_index && !module.find("weight_g_idx")) return;
  const StoredTensor& index = module.take("weight_g_idx", {DType::kI32}, {module.cols()});
  if (!index.has_values) return;
  // The tensor starts out as all -1, and stays so if the inputs were never reordered.
  if (!std::ranges::all_of(index.bytes, [](std::byte value) { return value == std::byte{0xFF}; })) {
    assign_groups(index, scales);
  }
}

void check_logical_shape(ModuleTensors& module) {
  if (!module.find("weight_shape")) return;
  const StoredTensor& tensor = module.take("weight_shape", {DType::kI64, DType::kI32}, {2});
  if (!tensor.has_values) return;
  const std::vector<float> shape = tensor.to_floats();
  if (shape[0] != static_cast<float>(module.rows()) ||
      shape[1] != static_cast<float>(module.cols())) {
    tensor.fail(
        fmt::format("holds [{}, {}], but [{}, {}] is expected. Check that config.json belongs to "
                    "these weights.",
                    shape[0], shape[1], module.rows(), module.cols()),
        Fault::kConfigMismatch);
  }
}

GroupScales take_scales(ModuleTensors& module, const WeightScheme& scheme) {
  // Only the MX formats, whose groups are 32 wide, store bare exponents.
  const bool is_mx = scheme.is_float && scheme.block == Block::group(32);
  GroupScales scales =
      scheme.has_global_scale
          ? take_block_scales(module, "weight_scale", scheme.block,
                              {DType::kF8E4M3, DType::kF32, DType::kBF16, DType::kF16})
      : is_mx
          ? take_block_scales(module, "weight_scale", scheme.block,
                              {DType::kU8, DType::kF8E8M0, DType::kF32, DType::kBF16, DType::kF16})
          : take_block_scales(module, "weight_scale", scheme.block);
  take_group_index(module, scheme, scales);
  return scales;
}

Form read_scheme(ModuleTensors& module, const WeightScheme& scheme) {
  module.expect_format(describe(scheme));
  check_logical_shape(module);
  if (scheme.is_symmetric) skip_symmetric_zeros(module);
  if (scheme.is_float && scheme.bits == 8) {
    return Fp8Form{take_fp8_codes(module), take_scales(module, scheme)};
  }
  if (scheme.is_float) {
    CodebookForm form = take_e2m1_codes(module, "weight_packed");
    form.scales = take_scales(module, scheme);
    if (scheme.has_global_scale) {
      form.tensor_scale = 1 / take_tensor_scale(module, "weight_global_scale");
    }
    return form;
  }
  const bool is_packed = module.find("weight_packed") || !module.find("weight");
  AffineIntForm form{
      is_packed ? take_packed_codes(module, scheme.bits) : take_unpacked_codes(module, scheme.bits),
      take_scales(module, scheme)};
  form.zeros = scheme.is_symmetric
                   ? std::vector<std::uint8_t>(form.scales.values.size(), 1 << (scheme.bits - 1))
                   : take_zeros(module, scheme);
  return form;
}

Form read_module(ModuleTensors& module, const CompressedTensorsConfig& config) {
  const StoredTensor* weight = module.find("weight");
  if (weight != nullptr && is_plain_float(weight->dtype) && !module.find("weight_packed")) {
    weight->fail(
        "is not yet rounded to the scales beside it. Save the model again with "
        "save_compressed=True.");
  }
  const WeightScheme* scheme = config.scheme_of(module.spec());
  if (scheme == nullptr) {
    module.fail(
        "is quantized, but no entry of 'config_groups' has it among its targets. Check that the "
        "config belongs to these weights.");
  }
  return read_scheme(module, *scheme);
}

}  // namespace

Format compressed_tensors_format(const FormatConfig& config) {
  const CompressedTensorsConfig groups(config.main);
  return {{"compressed-tensors"},
          {"weight_packed", "weight_scale"},
          [groups](ModuleTensors& module) { return read_module(module, groups); },
          groups.has_fp8_kv_scales(),
          Format::Rescaling::kPossible,
          Format::Fusing::kEachProjection};
}

}  // namespace graft
