// AWQ, as AutoAWQ writes it: W = (code - zero) * scale, with 4-bit codes and zeros.

#include <fmt/format.h>

#include <array>

#include "quant/codes.h"
#include "quant/int_scheme.h"

namespace graft {
namespace {

// In the gemm layout a word holds eight outputs. Output i is in this nibble of it.
constexpr std::array<int, 8> kNibbleOfOutput = {0, 4, 1, 5, 2, 6, 3, 7};

// One stage of a transposition: swaps the off-diagonal squares of side kSide.
template <int kSide, std::uint32_t kMask>
void swap_squares(std::array<std::uint32_t, 8>& words) {
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i) {
    if ((i & kSide) != 0) continue;
    const std::uint32_t change = ((words[i] >> (4 * kSide)) ^ words[i + kSide]) & kMask;
    words[i] ^= change << (4 * kSide);
    words[i + kSide] ^= change;
  }
}

// Transposes eight input channels' rows, of `width` words each, into one word per output channel.
void transpose_nibbles(std::array<const std::byte*, 8> inputs, std::size_t width,
                       std::uint32_t* __restrict out) {
  for (std::size_t j = 0; j < width; ++j) {
    std::array<std::uint32_t, 8> words{};
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) words[i] = load_unaligned<std::uint32_t>(inputs[i] + 4 * j);
    swap_squares<4, 0x0000FFFF>(words);
    swap_squares<2, 0x00FF00FF>(words);
    swap_squares<1, 0x0F0F0F0F>(words);
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) out[8 * j + i] = words[kNibbleOfOutput[i]];
  }
}

// Repacks [cols, rows / 8] words as [cols / 8, rows], which keeps reads and writes sequential.
Codes gemm_codes(const StoredTensor& qweight) {
  const std::size_t cols = qweight.shape[0];
  const std::size_t width = qweight.shape[1];
  const std::size_t num_bands = ceil_div(cols, 8);
  const auto memory = allocate_codes(num_bands * width * 8 * 4);
  auto* words = reinterpret_cast<std::uint32_t*>(memory.get());
  for (std::size_t band = 0; band < num_bands; ++band) {
    std::array<const std::byte*, 8> inputs{};
    for (std::size_t i = 0; i < 8; ++i) {
      inputs[i] = &qweight.bytes[std::min(8 * band + i, cols - 1) * width * 4];
    }
    transpose_nibbles(inputs, width, words + band * width * 8);
  }
  qweight.release();
  return {4, reinterpret_cast<const std::byte*>(words), 4, width * 8 * 4, memory};
}

std::vector<std::uint8_t> gemm_zeros(const StoredTensor& qzeros) {
  std::vector<std::uint8_t> zeros(8 * qzeros.num_elements());
  for (std::size_t j = 0; j < qzeros.num_elements(); ++j) {
    const auto word = load_unaligned<std::uint32_t>(&qzeros.bytes[4 * j]);
    for (int i = 0; i < 8; ++i) zeros[8 * j + i] = (word >> (4 * kNibbleOfOutput[i])) & 0xF;
  }
  qzeros.release();
  return zeros;
}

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
  return {gemm_codes(qweight), std::move(scales), gemm_zeros(qzeros)};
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
