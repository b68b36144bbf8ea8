#include "quant/format.h"

#include <fmt/format.h>

#include <array>

#include "base/text.h"

namespace graft {
namespace {

struct Method {
  std::string_view name;  // the value of quant_method
  Format (*make)(const FormatConfig&);
  std::string_view side_file;  // read beside config.json's own entry
};

constexpr std::string_view kModelOptFile = "hf_quant_config.json";
constexpr std::string_view kGptqFile = "quantize_config.json";
constexpr std::array<std::string_view, 4> kSideFiles = {
    kModelOptFile, kGptqFile, "quant_config.json", "quantization_config.json"};

constexpr auto kMethods = std::to_array<Method>({
    {"auto-round", auto_round_format, ""},
    {"auto_round", auto_round_format, ""},
    {"intel/auto-round", auto_round_format, ""},
    {"awq", awq_format, kGptqFile},
    {"bitsandbytes", bitsandbytes_format, ""},
    {"compressed-tensors", compressed_tensors_format, ""},
    {"fbgemm_fp8", fp8_format, ""},
    {"fp8", fp8_format, ""},
    {"gguf", gguf_format, ""},
    {"gptq", gptq_format, kGptqFile},
    {"modelopt", modelopt_format, kModelOptFile},
    {"mxfp4", mxfp4_format, ""},
    {"quark", quark_format, ""},
    {"torchao", torchao_format, ""},
});

std::optional<Config> find_inline(const Config& config) {
  for (const std::string_view key : {"quantization_config", "compression_config"}) {
    if (!config.is_blank(key)) return config.child(key);
  }
  for (const std::string_view key : {"text_config", "llm_config"}) {
    if (const auto decoder = config.child(key)) return find_inline(*decoder);
  }
  return std::nullopt;
}

std::optional<Config> find_side_file(const SideConfigs& side_configs) {
  for (const std::string_view name : kSideFiles) {
    auto config = side_configs.find(name);
    if (config && !config->keys().empty()) return config;
  }
  return std::nullopt;
}

// Infers the method: older configs have no quant_method, and ModelOpt's may name another method.
std::string method_of(const Config& config, bool is_side_file) {
  std::string method = lower_case_value(config, "quant_method");
  const bool says_modelopt = config.is_object("producer") &&
                             lower_case_value(*config.child("producer"), "name") == "modelopt";
  if (says_modelopt || method.starts_with("modelopt")) return "modelopt";
  if (!method.empty()) return method;
  if (config.contains("load_in_4bit") || config.contains("load_in_8bit")) return "bitsandbytes";
  if (config.has("quant_algo") || config.is_object("quantization")) return "modelopt";
  if (config.has("config_groups")) return "compressed-tensors";
  if (config.has("w_bit")) return "awq";
  if (config.has("bits") && (is_side_file || config.has("desc_act"))) return "gptq";
  config.fail("quant_method",
              "is missing, and the other keys are those of no format that graft reads (MLX's is "
              "not read). Add it, or use another copy of the model.");
}

}  // namespace

std::optional<Format> detect_format(const SideConfigs& side_configs, const Config& config) {
  std::optional<Config> main = find_inline(config);
  const bool is_side_file = !main;
  if (is_side_file) main = find_side_file(side_configs);
  if (!main) return std::nullopt;

  const std::string name = method_of(*main, is_side_file);
  for (const Method& method : kMethods) {
    if (method.name != name) continue;
    if (is_side_file || method.side_file.empty()) return method.make({*main, std::nullopt});
    return method.make({*main, side_configs.find(method.side_file)});
  }
  refuse(*main, "quant_method",
         "is not among the methods that graft reads (awq, gptq, auto-round, compressed-tensors, "
         "fp8, fbgemm_fp8, modelopt, mxfp4, quark, torchao and bitsandbytes)");
}

void refuse(const Config& config, std::string_view key, std::string_view reason) {
  const std::string value = config.is_string(key)
                                ? fmt::format("'{}'", printable(config.require<std::string>(key)))
                                : "set";
  config.fail(key,
              fmt::format("is {}, which {}. Use a copy of the model in another format, or the "
                          "unquantized one with --quantization int8.",
                          value, reason),
              Fault::kUnsupported);
}

void refuse_if_set(const Config& config, std::string_view key, std::string_view reason) {
  if (!config.is_blank(key)) refuse(config, key, reason);
}

std::string lower_case_value(const Config& config, std::string_view key,
                             std::string_view fallback) {
  return to_lower(config.find<std::string>(key).value_or(std::string(fallback)));
}

}  // namespace graft
