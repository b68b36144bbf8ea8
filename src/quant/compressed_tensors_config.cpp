#include "quant/compressed_tensors_config.h"

#include <fmt/format.h>

#include <array>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "checkpoint/module_names.h"
#include "quant/format.h"

namespace graft {
namespace {

constexpr std::array<std::string_view, 9> kFormats = {
    "dense",           "float-quantized",      "int-quantized",
    "mixed-precision", "mxfp4-pack-quantized", "mxfp8-quantized",
    "naive-quantized", "nvfp4-pack-quantized", "pack-quantized"};

// An entry of config_groups may be a preset's name with a list of targets.
constexpr std::array<std::pair<std::string_view, WeightScheme>, 13> kPresets = {{
    {"w4a16", {false, 4, Block::group(128)}},
    {"w4a16_asym", {false, 4, Block::group(128), false}},
    {"w8a8", {false, 8, Block::channel()}},
    {"int8", {false, 8, Block::channel()}},
    {"fp8", {true, 8, Block::tensor()}},
    {"fp8_dynamic", {true, 8, Block::channel()}},
    {"fp8_block", {true, 8, {128, 128}}},
    {"mxfp8", {true, 8, Block::group(32)}},
    {"mxfp8a16", {true, 8, Block::group(32)}},
    {"mxfp4", {true, 4, Block::group(32)}},
    {"mxfp4a16", {true, 4, Block::group(32)}},
    {"nvfp4", {true, 4, Block::group(16), true, true}},
    {"nvfp4a16", {true, 4, Block::group(16), true, true}},
}};

void require_known_format(const Config& config) {
  if (std::ranges::find(kFormats, lower_case_value(config, "format", "dense")) == kFormats.end()) {
    refuse(config, "format", "is not a compressed-tensors layout that graft reads");
  }
}

void refuse_sparsity(const Config& config) {
  if (config.is_blank("sparsity_config")) return;
  const Config sparsity = *config.child("sparsity_config");
  if (lower_case_value(sparsity, "format", "dense") != "dense") {
    refuse(sparsity, "format", "stores sparse weights, and graft reads none");
  }
}

// Transforms at weight_input and weight_output are folded into the stored weights already.
void refuse_transforms_at_run_time(const Config& config) {
  if (config.is_blank("transform_config")) return;
  const auto groups = config.child("transform_config")->child("config_groups");
  if (!groups) return;
  for (const std::string& name : groups->keys()) {
    const auto group = groups->child(name);
    if (!group || !group->has("apply")) continue;
    for (const Json& entry : group->json().at("apply")) {
      const Config step = Config::parse(entry.dump(), group->where("apply"));
      const std::string location = lower_case_value(step, "location");
      if (location != "weight_input" && location != "weight_output") {
        refuse(step, "location", "means a rotation at run time that graft does not apply");
      }
    }
  }
}

Block block_of(const Config& weights) {
  const auto group = find_group(weights, "group_size");
  const std::string strategy = lower_case_value(weights, "strategy");
  if (strategy.empty()) return group.value_or(Block::tensor());
  if (strategy == "tensor") return Block::tensor();
  if (strategy == "channel") return Block::channel();
  const bool is_group = strategy == "group" || strategy == "tensor_group";
  if (!is_group && strategy != "block") {
    refuse(weights, "strategy", "is not a strategy that graft reads for weights");
  }
  if (const auto block = is_group ? group : find_block(weights, "block_structure")) return *block;
  weights.fail(is_group ? "group_size" : "block_structure",
               fmt::format("is missing, and strategy '{}' needs it. Add it.", strategy));
}

bool has_group_index(const Config& weights) {
  if (!weights.is_string("actorder")) return weights.find<bool>("actorder").value_or(false);
  const std::string order = lower_case_value(weights, "actorder");
  return order == "group" || order == "dynamic";
}

WeightScheme scheme_from(const Config& weights) {
  const std::string type = lower_case_value(weights, "type", "int");
  if (type != "int" && type != "float") refuse(weights, "type", "is neither int nor float");
  const WeightScheme scheme{type == "float",
                            weights.find<int>("num_bits").value_or(8),
                            block_of(weights),
                            weights.find<bool>("symmetric").value_or(true),
                            lower_case_value(weights, "strategy") == "tensor_group",
                            has_group_index(weights)};
  if (scheme.is_float ? scheme.bits != 4 && scheme.bits != 8 : scheme.bits < 1 || scheme.bits > 8) {
    weights.fail("num_bits",
                 fmt::format("is {}, but graft reads integers of 1 to 8 bits, and floats of 4 or "
                             "8. Use a copy of the model with one of those.",
                             scheme.bits));
  }
  if (scheme.is_float && !scheme.is_symmetric) {
    weights.fail("symmetric",
                 "is false, but graft reads no zero points for floats. Use a copy of "
                 "the model that is quantized symmetrically.");
  }
  return scheme;
}

}  // namespace

CompressedTensorsConfig::CompressedTensorsConfig(const Config& config) {
  refuse_sparsity(config);
  require_known_format(config);
  refuse_transforms_at_run_time(config);
  if (const auto groups = config.child("config_groups")) {
    for (const std::string& name : groups->keys()) add_group(*groups, name);
  }
  for (const auto& [target, scheme] : by_target_) {
    if (target.starts_with("re:")) {
      by_pattern_.emplace_back(Pattern(target.substr(3), config.where("config_groups")), scheme);
    }
  }
  const auto is_first = [&](const auto& each) { return each.second == by_target_.begin()->second; };
  if (!by_target_.empty() && std::ranges::all_of(by_target_, is_first)) {
    only_scheme_ = by_target_.begin()->second;
  }
  if (const auto kv = config.child("kv_cache_scheme")) {
    const std::string strategy = lower_case_value(*kv, "strategy", "tensor");
    has_fp8_kv_scales_ = lower_case_value(*kv, "type") == "float" &&
                         kv->find<int>("num_bits").value_or(8) == 8 &&
                         (strategy == "tensor" || strategy == "attn_head");
  }
}

void CompressedTensorsConfig::add_group(const Config& groups, const std::string& name) {
  const auto assign = [&](const Config& holder, std::string_view key, const WeightScheme& scheme) {
    for (const std::string& target : holder.require<std::vector<std::string>>(key)) {
      by_target_[target] = scheme;
    }
  };
  if (groups.is_object(name)) {
    const Config group = *groups.child(name);
    require_known_format(group);
    if (const auto weights = group.child("weights"))
      assign(group, "targets", scheme_from(*weights));
    return;
  }
  for (const auto& [preset, scheme] : kPresets) {
    if (preset == to_lower(name)) return assign(groups, name, scheme);
  }
  groups.fail(name,
              "is not a preset that graft knows. Write it out, with 'targets' and 'weights'.");
}

const WeightScheme* CompressedTensorsConfig::scheme_of(const ModuleSpec& module) const {
  // Targets name modules as the model did in memory, which may not be as in the file.
  for (const std::string& name : spellings_of(module.name)) {
    if (const auto named = by_target_.find(name); named != by_target_.end()) return &named->second;
    for (const auto& [pattern, scheme] : by_pattern_) {
      if (pattern.matches_start(name)) return &scheme;
    }
  }
  const bool is_embedding = module.role == ModuleSpec::Role::kEmbedding;
  if (const auto typed = by_target_.find(is_embedding ? "Embedding" : "Linear");
      typed != by_target_.end()) {
    return &typed->second;
  }
  return only_scheme_ ? &*only_scheme_ : nullptr;
}

}  // namespace graft
