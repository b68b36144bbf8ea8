#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/side_configs.h"
#include "quant/canonical.h"
#include "quant/module_tensors.h"

namespace graft {

using Form = decltype(CanonicalWeight::form);

// How one checkpoint's quantized modules are read. The config says how to decode a module, but the
// module's tensors say whether it is quantized, since every tool reads skip lists differently.
struct Format {
  // Whether the quantizer folds channel scales into the weights. Many tools can run AWQ or
  // SmoothQuant first and leave no record of it.
  enum class Rescaling : std::uint8_t { kNever, kPossible, kAwq };

  // The unit that the quantizer treats as one matrix when it stores experts fused.
  enum class Fusing : std::uint8_t {
    kEachProjection,  // gate and up are quantized separately, then concatenated
    kEachExpert,
    kAllExperts,
  };

  // The values of --quantization that describe the checkpoint. The first is its own name.
  std::vector<std::string_view> names;
  // A module that has any of these tensors is quantized.
  std::vector<std::string_view> companions;
  // Calls expect_format(), then takes the module's tensors. Safe to call from several threads.
  std::function<Form(ModuleTensors&)> read;
  // False if the checkpoint's KV scales were calibrated for something other than FP8.
  bool has_fp8_kv_scales = true;
  Rescaling rescaling = Rescaling::kPossible;
  Fusing fusing = Fusing::kEachExpert;
  // Whether --quantization may round the layers that the checkpoint leaves unquantized.
  bool allows_rounding = false;
};

// A quantization config, and the producer's own file beside it if there are both.
struct FormatConfig {
  Config main;
  std::optional<Config> side;

  // The config that has a value for `key`, preferring `main`.
  [[nodiscard]] const Config& holder_of(std::string_view key) const {
    return !main.has(key) && side && side->has(key) ? *side : main;
  }
};

// Nothing if the checkpoint declares no quantization. Throws CheckpointError if it declares one
// that cannot be read.
std::optional<Format> detect_format(const SideConfigs& side_configs, const Config& config);

// One for each producer. Each throws CheckpointError for a variant that it does not read.
Format auto_round_format(const FormatConfig& config);
Format awq_format(const FormatConfig& config);
Format bitsandbytes_format(const FormatConfig& config);
Format compressed_tensors_format(const FormatConfig& config);
Format fp8_format(const FormatConfig& config);
Format gguf_format(const FormatConfig& config);
Format gptq_format(const FormatConfig& config);
Format modelopt_format(const FormatConfig& config);
Format mxfp4_format(const FormatConfig& config);
Format quark_format(const FormatConfig& config);
Format torchao_format(const FormatConfig& config);

// Fails with "<key> is <value>, which <reason>".
[[noreturn]] void refuse(const Config& config, std::string_view key, std::string_view reason);

// Refuses `key` unless it is blank.
void refuse_if_set(const Config& config, std::string_view key, std::string_view reason);

// A string in lower case, or `fallback`.
std::string lower_case_value(const Config& config, std::string_view key,
                             std::string_view fallback = "");

}  // namespace graft
