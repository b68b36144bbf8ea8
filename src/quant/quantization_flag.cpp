#include "quant/quantization_flag.h"

#include <fmt/format.h>

#include <array>

#include "base/text.h"
#include "graft/errors.h"
#include "quant/at_load.h"

namespace graft {
namespace {

template <int kBlockRows, int kBlockCols>
Form int8(const CanonicalWeight& dense) {
  return round_to_int8(dense, {kBlockRows, kBlockCols});
}

template <int kBlockRows, int kBlockCols>
Form fp8(const CanonicalWeight& dense) {
  return round_to_fp8(dense, {kBlockRows, kBlockCols});
}

Form int4(const CanonicalWeight& dense) { return round_to_int4(dense); }

Form nf4(const CanonicalWeight& dense) { return round_to_nf4(dense); }

constexpr std::array<Rounding, 9> kRoundings = {{
    {"int4", "INT4 at load, groups of 64", int4},
    {"int8", "INT8 at load, groups of 128", int8<1, 128>},
    {"int8_per_channel_weight_only", "INT8 at load, per channel", int8<1, Block::kAll>},
    {"fp8", "FP8 at load, per channel", fp8<1, Block::kAll>},
    {"fp8_per_channel", "FP8 at load, per channel", fp8<1, Block::kAll>},
    {"ptpc_fp8", "FP8 at load, per channel", fp8<1, Block::kAll>},
    {"fp8_per_tensor", "FP8 at load, per tensor", fp8<Block::kAll, Block::kAll>},
    {"fp8_per_block", "FP8 at load, blocks of 128x128", fp8<128, 128>},
    {"bitsandbytes", "NF4 at load", nf4},
}};

// vLLM's values, many of which name a GPU kernel, and the entry of Format::names that each implies.
constexpr auto kSpellings = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"auto-round", "auto-round"},
    {"auto_round", "auto-round"},
    {"inc", "auto-round"},
    {"awq", "awq"},
    {"auto_awq", "awq"},
    {"awq_marlin", "awq"},
    {"cpu_awq", "awq"},
    {"ipex", "awq"},
    {"marlin", "awq"},
    {"moe_wna16", "awq"},
    {"bitsandbytes", "bitsandbytes"},
    {"compressed-tensors", "compressed-tensors"},
    {"compressed_tensors", "compressed-tensors"},
    {"fbgemm_fp8", "fbgemm_fp8"},
    {"fp8", "fp8"},
    {"gguf", "gguf"},
    {"gptq", "gptq"},
    {"auto_gptq", "gptq"},
    {"cpu_gptq", "gptq"},
    {"gptq_bitblas", "gptq"},
    {"gptq_marlin", "gptq"},
    {"ipex", "gptq"},
    {"marlin", "gptq"},
    {"moe_wna16", "gptq"},
    {"modelopt", "modelopt"},
    {"modelopt_mixed", "modelopt"},
    {"modelopt_fp4", "modelopt_fp4"},
    {"modelopt_mxfp8", "modelopt_mxfp8"},
    {"mxfp4", "mxfp4"},
    {"gpt_oss_mxfp4", "mxfp4"},
    {"quark", "quark"},
    {"torchao", "torchao"},
});

}  // namespace

const Rounding* resolve_quantization_flag(std::string_view flag,
                                          const std::optional<Format>& format) {
  const std::string name = to_lower(flag);
  if (name.empty() || name == "none") return nullptr;
  const auto* rounding = std::ranges::find(kRoundings, name, &Rounding::flag);
  bool is_known = rounding != kRoundings.end();
  if (is_known && (!format || format->allows_rounding)) return rounding;

  for (const auto& [spelling, implied] : kSpellings) {
    if (spelling != name) continue;
    if (format && std::ranges::count(format->names, implied) > 0) return nullptr;
    is_known = true;
  }
  if (!is_known) {
    throw OptionError(fmt::format(
        "--quantization '{}' is not a method that graft has. Leave the flag out to take the "
        "checkpoint as it is, or use int4, int8, fp8 or bitsandbytes to quantize a plain one at "
        "load.",
        printable(flag)));
  }
  if (format) {
    throw OptionError(
        fmt::format("--quantization {} contradicts the checkpoint, which is quantized with {}. "
                    "Leave the flag out: the format is read from the checkpoint.",
                    name, format->names.front()));
  }
  throw OptionError(fmt::format(
      "--quantization {} needs a checkpoint in that format, but this one's config declares no "
      "quantization. Leave the flag out, or use int4, int8, fp8 or bitsandbytes to quantize it at "
      "load.",
      name));
}

}  // namespace graft
