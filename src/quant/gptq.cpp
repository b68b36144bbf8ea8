// GPTQ, as AutoGPTQ and GPTQModel write it: W[n, k] = (code - zero[g, n]) * scale[g, n], where
// g = g_idx[k]. The columns of qweight and the rows of qzeros are bit streams.

#include <fmt/format.h>

#include "quant/codes.h"
#include "quant/int_scheme.h"

namespace graft {
namespace {

// Version 1 stores zero - 1 by subtracting from whole packed words, so a zero point of 0 borrows
// from the next field. At 3 bits, where fields cross words, it subtracts field by field.
void undo_version_1(std::span<std::uint8_t> zeros, int bits, DType word) {
  const std::size_t fields_per_word = bits == 3 ? 1 : 8 * size_of(word) / bits;
  for (std::size_t first = 0; first < zeros.size(); first += fields_per_word) {
    unsigned carry = 0;
    for (auto& zero : zeros.subspan(first, std::min(fields_per_word, zeros.size() - first))) {
      const unsigned sum = zero + 1 + carry;
      zero = static_cast<std::uint8_t>(sum & ((1U << bits) - 1));
      carry = sum >> bits;
    }
  }
}

// Detects a mislabelled version: symmetric zero points all equal the middle code, so under the
// wrong version all are off by one.
void require_version(const StoredTensor& qzeros, const std::vector<std::uint8_t>& zeros,
                     const IntScheme& scheme, GptqVersion version) {
  constexpr std::size_t kTooManyForChance = 256;
  if (!scheme.is_symmetric && zeros.size() < kTooManyForChance) return;
  const bool is_version_1 = version == GptqVersion::k1;
  const int misread = (1 << (scheme.bits - 1)) + (is_version_1 ? 1 : -1);
  if (!std::ranges::all_of(zeros, [&](int zero) { return zero == misread; })) return;
  qzeros.fail(
      fmt::format("holds the zero points of GPTQ version {}, but the config says version {}, which "
                  "would shift "
                  "every weight by one step. Set 'checkpoint_format' to '{}' (for auto-round, "
                  "'packing_format' "
                  "to '{}').",
                  is_version_1 ? 2 : 1, is_version_1 ? 1 : 2, is_version_1 ? "gptq_v2" : "gptq",
                  is_version_1 ? "auto_round" : "auto_round:auto_gptq"),
      Fault::kGptqVersion);
}

std::vector<std::uint8_t> take_gptq_zeros(ModuleTensors& module, const IntScheme& scheme,
                                          DType word, GptqVersion version) {
  const int rows = module.rows();
  const int num_groups = ceil_div(module.cols(), scheme.group.cols);
  const StoredTensor& qzeros =
      module.take("qzeros", {word}, {num_groups, num_words(rows, scheme.bits, word)});
  if (!qzeros.has_values) return {};
  std::vector<std::uint8_t> zeros(product(num_groups, rows));
  for (int group = 0; group < num_groups; ++group) {
    const auto out = std::span(zeros).subspan(product(group, rows), rows);
    BitStreams{qzeros, scheme.bits, BitStreams::Along::kRows}.unpack(group, out);
    if (version == GptqVersion::k1) undo_version_1(out, scheme.bits, word);
  }
  qzeros.release();
  require_version(qzeros, zeros, scheme, version);
  return zeros;
}

const StoredTensor& take_qweight(ModuleTensors& module, int bits, GptqVersion version) {
  const StoredTensor& qweight =
      module.take("qweight", {DType::kI32, DType::kI8, DType::kI16, DType::kI64});
  // GPTQModel's writer and reader disagree on version 1 with int64 words, and on 3 bits in any word
  // but int32.
  const bool is_unsettled = qweight.dtype == DType::kI64 && version == GptqVersion::k1;
  if (is_unsettled || (bits == 3 && qweight.dtype != DType::kI32)) {
    qweight.fail(fmt::format("packs {}-bit codes in {} words, whose zero points have no settled "
                             "layout. Quantize the "
                             "model again with pack_dtype int32.",
                             bits, name_of(qweight.dtype)),
                 Fault::kUnsupported);
  }
  module.require_shape(qweight, {num_words(module.cols(), bits, qweight.dtype), module.rows()});
  return qweight;
}

std::optional<GptqVersion> find_version(const Config& config) {
  refuse_if_set(config, "is_marlin_format", "means weights shuffled for one GPU kernel");
  const std::string_view key = config.has("checkpoint_format") ? "checkpoint_format" : "format";
  const std::string format = lower_case_value(config, key);
  if (format.empty()) return std::nullopt;
  if (format != "gptq" && format != "gptq_v2") {
    refuse(config, key, "is not a GPTQ layout that graft reads (gptq or gptq_v2)");
  }
  return format == "gptq" ? GptqVersion::k1 : GptqVersion::k2;
}

GptqVersion version_of(const FormatConfig& config) {
  const auto main = find_version(config.main);
  const auto side = config.side ? find_version(*config.side) : std::nullopt;
  if (main && side && main != side) {
    config.main.fail("checkpoint_format",
                     fmt::format("differs from the one in {}. Correct the one that is wrong.",
                                 config.side->file_name()));
  }
  return main.value_or(side.value_or(GptqVersion::k1));
}

}  // namespace

AffineIntForm read_gptq(ModuleTensors& module, const IntScheme& scheme, GptqVersion version) {
  if (module.spec().role == ModuleSpec::Role::kEmbedding) {
    module.fail(
        "is an embedding packed by GPTQ, which graft does not read. Quantize the model again and "
        "leave its embeddings as they are.",
        Fault::kUnsupported);
  }
  const StoredTensor& qweight = take_qweight(module, scheme.bits, version);
  AffineIntForm form{.scales = take_scales_by_group(module, scheme.group),
                     .zeros = take_gptq_zeros(module, scheme, qweight.dtype, version)};
  if (module.find("g_idx") || (scheme.has_act_order && scheme.group.cols < module.cols())) {
    assign_groups(module.take("g_idx", {DType::kI32}, {module.cols()}), form.scales);
  }
  form.codes =
      codes_of({qweight, scheme.bits, BitStreams::Along::kColumns}, module.rows(), module.cols());
  return form;
}

Format gptq_format(const FormatConfig& config) {
  const GptqVersion version = version_of(config);
  const auto read = [schemes = DynamicSchemes(config), version](ModuleTensors& module) {
    const IntScheme& scheme = schemes.of(module.spec().name);
    module.expect_format(scheme.describe("GPTQ"));
    return read_gptq(module, scheme, version);
  };
  return {.names = {"gptq"},
          .companions = {"qweight", "qzeros", "scales", "g_idx"},
          .read = read,
          .rescaling = Format::Rescaling::kNever};
}

}  // namespace graft
