#include "lora/peft_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/text.h"

namespace graft {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kMerge = "Merge the adapter into the model with PEFT, and serve that.";

constexpr std::array<std::pair<std::string_view, std::string_view>, 3> kRefusedFields = {{
    {"layer_replication", "makes a model with other layers than the one being served"},
    {"kasa_config", "truncates the base weights"},
    {"arrow_config", "routes among several adapters"},
}};

// The inits that leave the base weights alone.
constexpr std::array kPlainInits = {"gaussian"sv, "eva"sv, "orthogonal"sv, "mica"sv, "nora"sv};

// Fields that are read, that the tensors already reflect, or that matter only in training.
constexpr auto kKnownFields = std::to_array<std::string_view>({
    "alora_invocation_tokens",
    "alpha_pattern",
    "astra_config",
    "auto_mapping",
    "base_model_name_or_path",
    "bias",
    "corda_config",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "fan_in_fan_out",
    "inference_mode",
    "init_lora_weights",
    "layers_pattern",
    "layers_to_transform",
    "loftq_config",
    "lora_B_layout",
    "lora_alpha",
    "lora_bias",
    "lora_dropout",
    "lora_ga_config",
    "megatron_config",
    "megatron_core",
    "modules_to_save",
    "modules_to_tie",
    "monteclora_config",
    "peft_type",
    "peft_version",
    "qalora_group_size",
    "r",
    "rank_pattern",
    "revision",
    "runtime_config",
    "target_modules",
    "target_modules_to_tie",
    "target_parameters",
    "task_type",
    "trainable_token_indices",
    "unsloth_fixed",
    "unsloth_fused_expert_lora",
    "use_bdlora",
    "use_dora",
    "use_qalora",
    "use_rslora",
    "velora_config",
});

void refuse_other_types(const Config& config) {
  if (!config.has("peft_type")) {
    config.fail("peft_type",
                "is missing, so PEFT did not write this file. MLX and others use its name for "
                "formats of their own; convert the adapter to PEFT's, or merge it into the model.");
  }
  if (const auto type = config.require<std::string>("peft_type"); to_lower(type) != "lora") {
    config.fail("peft_type", fmt::format("is '{}', but graft serves only LORA adapters. {}",
                                         printable(type), kMerge));
  }
}

void refuse_changed_base(const Config& config) {
  if (!config.is_string("init_lora_weights")) return;
  const std::string init = to_lower(config.require<std::string>("init_lora_weights"));
  if (std::ranges::count(kPlainInits, init) > 0) return;
  config.fail(
      "init_lora_weights",
      fmt::format("is '{}', which changes the base weights. Convert the adapter with "
                  "PEFT's path_initial_model_for_weight_conversion, or if the model being served "
                  "has those changed weights, set the field to true.",
                  printable(init)));
}

const Config& checked(const Config& config) {
  refuse_other_types(config);
  for (const auto& [field, reason] : kRefusedFields) {
    if (!config.is_blank(field))
      config.fail(field, fmt::format("is set, which {}. {}", reason, kMerge));
  }
  refuse_changed_base(config);
  for (const char* field : {"alora_invocation_tokens", "lora_bias"}) {
    if (config.is_blank("use_dora") || config.is_blank(field)) continue;
    config.fail(field, "is set beside use_dora, but PEFT makes no such adapter. Restore the file.");
  }
  return config;
}

template <class T>
std::vector<T> list_of(const Config& config, std::string_view key) {
  return config.find<std::vector<T>>(key).value_or(std::vector<T>());
}

// Whether a key can be matched as a literal name. PEFT treats every key as a regex, but in practice
// the dots of a dotted name match only dots.
bool is_plain_name(std::string_view key) {
  return key.find_first_of(R"(*+?^$()[]{}|\)") == key.npos && !key.starts_with('.') &&
         !key.ends_with('.') && key.find("..") == key.npos;
}

// Calls visit() on a name and on each of its dotted suffixes: "a.b.c", "b.c", "c".
template <class Visit>
void for_each_tail(std::string_view name, const Visit& visit) {
  visit(name);
  for (std::size_t dot = name.find('.'); dot != name.npos; dot = name.find('.', dot + 1)) {
    visit(name.substr(dot + 1));
  }
}

}  // namespace

PeftConfig::PerModule::PerModule(const Config& config, const char* key, const char* pattern_key)
    : fallback(config.get<double>(key, 8)) {
  if (config.is_blank(pattern_key)) return;
  const Config exceptions = config.child(pattern_key).value();
  for (const auto& item : exceptions.json().items()) {
    const std::string& name = item.key();
    if (is_plain_name(name)) {
      names.emplace(name, values.size());
    } else {
      patterns.emplace_back(Pattern(fmt::format(R"((.*\.)?({}))", name), exceptions.where(name)),
                            values.size());
    }
    // require() looks the key up in linear time, so it is called only to raise the error.
    values.push_back(item.value().is_number() ? item.value().get<double>()
                                              : exceptions.require<double>(name));
  }
}

double PeftConfig::PerModule::of(const std::string& module) const {
  std::size_t first = values.size();
  for_each_tail(module, [&](std::string_view tail) {
    if (const auto found = names.find(tail); found != names.end()) {
      first = std::min(first, found->second);
    }
  });
  for (const auto& [pattern, index] : patterns) {
    if (index < first && pattern.matches_whole(module)) first = index;
  }
  return first < values.size() ? values[first] : fallback;
}

PeftConfig::PeftConfig(const Config& config)
    : fields_(checked(config)),
      rank_(config, "r", "rank_pattern"),
      alpha_(config, "lora_alpha", "alpha_pattern") {
  for (std::string& name : list_of<std::string>(config, "target_parameters")) {
    target_parameters_.insert(std::move(name));
  }
}

std::string PeftConfig::text_of(std::string_view field) const {
  return fields_.is_string(field) ? fields_.require<std::string>(field) : "";
}

int PeftConfig::rank_of(const std::string& module) const {
  const double rank = rank_.of(module);
  if (rank >= 1 && rank <= 1e6 && rank == std::floor(rank)) return static_cast<int>(rank);
  fields_.fail(
      rank == rank_.fallback ? "r" : "rank_pattern",
      fmt::format("gives '{}' the rank {}, but a positive whole number is expected. Correct it.",
                  printable(module), rank));
}

float PeftConfig::scale_of(const std::string& module) const {
  const double rank = rank_of(module);
  const double alpha = alpha_.of(module);
  if (std::abs(alpha) > 1e30) fields_.fail("lora_alpha", "is too large for float32. Correct it.");
  return static_cast<float>(alpha / (is_set("use_rslora") ? std::sqrt(rank) : rank));
}

bool PeftConfig::copies(std::string_view module) const {
  const std::string path = fmt::format(".{}.", module);
  return std::ranges::any_of(
      list_of<std::string>(fields_, "modules_to_save"),
      [&](const std::string& name) { return path.find("." + name + ".") != std::string::npos; });
}

bool PeftConfig::targets_parameter(std::string_view parameter) const {
  bool is_target = false;
  for_each_tail(parameter,
                [&](std::string_view tail) { is_target |= target_parameters_.contains(tail); });
  return is_target;
}

std::optional<std::vector<int>> PeftConfig::trained_tokens(std::string_view module,
                                                           bool is_embedding) const {
  constexpr std::string_view kField = "trainable_token_indices";
  if (fields_.is_blank(kField)) return std::nullopt;
  if (!fields_.is_object(kField))
    return is_embedding ? fields_.find<std::vector<int>>(kField) : std::nullopt;
  const Config by_module = fields_.child(kField).value();
  for (const std::string& name : by_module.keys()) {
    if (module.ends_with(name)) return by_module.find<std::vector<int>>(name);
  }
  return std::nullopt;
}

int PeftConfig::num_blocks(std::string_view module, std::string_view list) const {
  if (fields_.is_blank("use_bdlora")) return 1;
  const Config bdlora = fields_.child("use_bdlora").value();
  const auto occurs = [&](const std::string& part) {
    return module.find(part) != std::string::npos;
  };
  if (std::ranges::none_of(list_of<std::string>(bdlora, list), occurs)) return 1;
  const int count = bdlora.get("nblocks", 1);
  if (count < 1) bdlora.fail("nblocks", "must be at least 1. Correct it.");
  return count;
}

int PeftConfig::num_blocks_of_a(std::string_view module) const {
  return num_blocks(module, "target_modules_bd_a");
}

int PeftConfig::num_blocks_of_b(std::string_view module) const {
  return num_blocks(module, "target_modules_bd_b");
}

std::vector<int> PeftConfig::invocation_tokens() const {
  return list_of<int>(fields_, "alora_invocation_tokens");
}

std::vector<std::string> PeftConfig::warnings() const {
  std::vector<std::string> sentences;
  for (const std::string& key : fields_.keys()) {
    if (fields_.is_blank(key) || std::ranges::count(kKnownFields, key) > 0) continue;
    sentences.push_back(fmt::format("{} is not a field that graft knows.", fields_.where(key)));
  }
  return sentences;
}

}  // namespace graft
