// AWQ, as AutoAWQ writes it: W = (code - zero) * scale, with 4-bit codes and zeros.

#include <fmt/format.h>

#include <algorithm>

#include "quant/codes.h"
#include "quant/int_scheme.h"
#include "quant/nibble_words.h"

namespace graft {
namespace {

void require_4_bits(const ModuleTensors& module, const IntScheme& scheme) {
  if (scheme.bits == 4) return;
  module.fail(fmt::format(
      "has {} bits by the config, but AWQ is defined only for 4. Correct 'bits', or use a 4-bit "
      "copy of the model.",
      scheme.bits));
}

// The gemv layout packs along inputs, and pads each row's zeros and scales to `width` words.
AffineIntForm read_gemv(ModuleTensors& module, const IntScheme& scheme) {
  require_4_bits(module, scheme);
  const int rows = module.rows();
  const int cols = module.cols();
  const int num_groups = ceil_div(cols, scheme.group.cols);
  const std::int64_t width = round_up(ceil_div(num_groups, 8), scheme.group.cols == 32   ? 4
                                                               : scheme.group.cols == 64 ? 2
                                                                                         : 1);
  const auto& qweight = module.take("qweight", {DType::kI32}, {rows, num_words(cols, 4)});
  const auto& qzeros = module.take("qzeros", {DType::kI32}, {rows, width});
  const auto& stored =
      module.take("scales", {DType::kF16, DType::kBF16, DType::kF32}, {rows, 8 * width});
  if (!stored.has_values) return {};

  const std::vector<float> padded = read_scales(stored);
  std::vector<float> scales(product(rows, num_groups));
  std::vector<std::uint8_t> zeros(scales.size());
  for (int n = 0; n < rows; ++n) {
    std::copy_n(&padded[product(n, 8, width)], num_groups, &scales[product(n, num_groups)]);
    BitStreams{qzeros, 4, BitStreams::Along::kRows}.unpack(
        n, std::span(zeros).subspan(product(n, num_groups), num_groups));
  }
  // Padding can give a wrong group size the right shapes, so check where the nonzero scales end.
  const bool is_padded = 8 * width > num_groups;
  if (padded[num_groups - 1] == 0 || (is_padded && padded[num_groups] != 0)) {
    stored.fail(fmt::format("does not hold {} scales to a row, as {} inputs in {} need. Check that "
                            "'group_size' in the "
                            "config belongs to these weights.",
                            num_groups, cols, scheme.group.describe()),
                Fault::kConfigMismatch);
  }
  return {codes_of({qweight, 4, BitStreams::Along::kRows}, rows, cols),
          group_scales(scales, scheme.group, rows, cols),
          spread_over_rows(zeros, scheme.group, rows, cols)};
}

}  // namespace

AffineIntForm read_awq_gemm(ModuleTensors& module, const IntScheme& scheme) {
  require_4_bits(module, scheme);
  if (module.rows() % 8 != 0) {
    module.fail(fmt::format(
        "has {} outputs, but AWQ packs them in eights. Check that config.json belongs to these "
        "weights.",
        module.rows()));
  }
  const int width = module.rows() / 8;
  const auto& qweight = module.take("qweight", {DType::kI32}, {module.cols(), width});
  GroupScales scales = take_scales_by_group(module, scheme.group);
  const auto& qzeros =
      module.take("qzeros", {DType::kI32}, {ceil_div(module.cols(), scheme.group.cols), width});
  if (!qweight.has_values) return {};
  return {NibbleWords{qweight}.codes_packed_by_output(), std::move(scales),
          NibbleWords{qzeros}.unpack()};
}

Format awq_format(const FormatConfig& config) {
  const Config& main = config.main;
  if (lower_case_value(main, "backend") == "llm-awq") {
    refuse(main, "backend", "interleaves weights for one GPU kernel");
  }
  // GPTQModel also writes AWQ, with its own name for the layout.
  const std::string_view key = main.has("version") ? "version" : "format";
  const std::string layout = lower_case_value(main, key, "gemm");
  if (layout != "gemm" && layout != "gemv") {
    refuse(main, key, "is not an AWQ layout that graft reads (gemm or gemv)");
  }
  const auto read = [schemes = DynamicSchemes(config),
                     is_gemm = layout == "gemm"](ModuleTensors& module) {
    const IntScheme& scheme = schemes.of(module.spec().name);
    module.expect_format(scheme.describe(is_gemm ? "AWQ" : "AWQ gemv"));
    return is_gemm ? read_awq_gemm(module, scheme) : read_gemv(module, scheme);
  };
  return {.names = {"awq"},
          .companions = {"qweight", "qzeros", "scales"},
          .read = read,
          .rescaling = Format::Rescaling::kAwq};
}

}  // namespace graft
