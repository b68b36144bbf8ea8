#include "lora/peft_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "base/text.h"

namespace graft {
namespace {

using namespace std::string_view_literals;

constexpr std::array kRefusedFields = {"use_dora"sv,
                                       "lora_bias"sv,
                                       "trainable_token_indices"sv,
                                       "alora_invocation_tokens"sv,
                                       "layer_replication"sv,
                                       "use_qalora"sv,
                                       "use_bdlora"sv,
                                       "target_parameters"sv,
                                       "kasa_config"sv,
                                       "arrow_config"sv};

// Fields that are read, that the tensors already reflect, or that matter only in training.
constexpr std::array kKnownFields = {"peft_type"sv,
                                     "task_type"sv,
                                     "base_model_name_or_path"sv,
                                     "revision"sv,
                                     "auto_mapping"sv,
                                     "peft_version"sv,
                                     "inference_mode"sv,
                                     "r"sv,
                                     "lora_alpha"sv,
                                     "use_rslora"sv,
                                     "rank_pattern"sv,
                                     "alpha_pattern"sv,
                                     "target_modules"sv,
                                     "exclude_modules"sv,
                                     "layers_to_transform"sv,
                                     "layers_pattern"sv,
                                     "fan_in_fan_out"sv,
                                     "bias"sv,
                                     "modules_to_save"sv,
                                     "qalora_group_size"sv,
                                     "init_lora_weights"sv,
                                     "lora_dropout"sv,
                                     "loftq_config"sv,
                                     "eva_config"sv,
                                     "corda_config"sv,
                                     "megatron_config"sv,
                                     "megatron_core"sv,
                                     "runtime_config"sv,
                                     "ensure_weight_tying"sv};

void refuse_unsupported(const Config& config) {
  if (const auto type = config.require<std::string>("peft_type"); to_lower(type) != "lora") {
    config.fail("peft_type", fmt::format("is '{}', but graft serves only LORA adapters. Merge this "
                                         "one into the model with PEFT.",
                                         printable(type)));
  }
  for (const std::string_view field : kRefusedFields) {
    if (config.is_blank(field)) continue;
    config.fail(field, "is set, which graft cannot serve exactly. Merge the adapter with PEFT.");
  }
  if (!config.is_string("init_lora_weights")) return;
  const std::string init = to_lower(config.require<std::string>("init_lora_weights"));
  if (init != "gaussian" && init != "eva" && init != "orthogonal" && init != "mica") {
    config.fail("init_lora_weights",
                fmt::format("is '{}', which changes the base weights. Convert the adapter with "
                            "PEFT's path_initial_model_for_weight_conversion.",
                            printable(init)));
  }
}

}  // namespace

PeftConfig::PerModule::PerModule(const Config& config, const char* key, const char* pattern_key)
    : fallback(config.get<double>(key, 8)) {
  if (config.is_blank(pattern_key)) return;
  const Config patterns = config.child(pattern_key).value();
  for (const std::string& name : patterns.keys()) {
    exceptions.emplace_back(Pattern(fmt::format(R"((.*\.)?({}))", name), patterns.where(name)),
                            patterns.require<double>(name));
  }
}

double PeftConfig::PerModule::of(const std::string& module) const {
  for (const auto& [pattern, value] : exceptions) {
    if (pattern.matches_whole(module)) return value;
  }
  return fallback;
}

PeftConfig::PeftConfig(const Config& config)
    : rank_(config, "r", "rank_pattern"),
      alpha_(config, "lora_alpha", "alpha_pattern"),
      use_rslora_(config.get("use_rslora", false)) {
  refuse_unsupported(config);
  for (const std::string& key : config.keys()) {
    if (config.is_blank(key) || std::ranges::count(kKnownFields, key) > 0) continue;
    warnings_.push_back(fmt::format("{} is not a field that graft knows.", config.where(key)));
  }
}

int PeftConfig::rank_of(const std::string& module) const {
  return static_cast<int>(std::clamp(rank_.of(module), 0.0, 1e9));
}

float PeftConfig::scale_of(const std::string& module) const {
  const double rank = rank_.of(module);
  return static_cast<float>(alpha_.of(module) / (use_rslora_ ? std::sqrt(rank) : rank));
}

}  // namespace graft
