#include "quant/int_scheme.h"

#include <fmt/format.h>

#include "checkpoint/module_names.h"

namespace graft {

IntScheme IntScheme::updated(const Config& config) const {
  IntScheme scheme = *this;
  const std::string_view bits_key = config.has("w_bit") ? "w_bit" : "bits";
  scheme.bits = config.find<int>(bits_key).value_or(bits);
  if (scheme.bits != 2 && scheme.bits != 3 && scheme.bits != 4 && scheme.bits != 8) {
    config.fail(bits_key, fmt::format("is {}, but graft reads this format at 2, 3, 4 or 8 bits. "
                                      "Use a copy of the model with one of those widths.",
                                      scheme.bits));
  }
  scheme.group = find_group(config, config.has("q_group_size") ? "q_group_size" : "group_size")
                     .value_or(group);
  scheme.is_symmetric = config.find<bool>("sym").value_or(is_symmetric);
  scheme.has_act_order = config.find<bool>("desc_act").value_or(has_act_order) &&
                         !config.find<bool>("static_groups").value_or(false);
  return scheme;
}

std::string IntScheme::describe(std::string_view producer) const {
  return fmt::format("{} {}-bit, {}", producer, bits, group.describe());
}

DynamicSchemes::DynamicSchemes(const FormatConfig& config) {
  refuse_if_set(config.holder_of("rotation"), "rotation",
                "means a rotation that graft does not apply");
  refuse_if_set(config.holder_of("adapter"), "adapter",
                "means an error-correcting adapter that graft does not apply");
  if (config.side) default_ = default_.updated(*config.side);
  default_ = default_.updated(config.main);
  const auto dynamic = config.holder_of("dynamic").child("dynamic");
  if (!dynamic) return;
  for (const std::string& key : dynamic->keys()) {
    if (key.starts_with("-:")) continue;  // left dense, as the module's tensors will show
    const auto changes = dynamic->child(key);
    overrides_.emplace_back(Pattern(key.substr(key.starts_with("+:") ? 2 : 0), dynamic->where(key)),
                            changes ? default_.updated(*changes) : default_);
  }
}

const IntScheme& DynamicSchemes::of(std::string_view module) const {
  if (overrides_.empty()) return default_;
  for (const std::string& name : spellings_of(module)) {
    for (const auto& [pattern, scheme] : overrides_) {
      if (pattern.matches_start(name)) return scheme;
    }
  }
  return default_;
}

GroupScales take_scales_by_group(ModuleTensors& module, Block group) {
  const StoredTensor& scales = module.take("scales", {DType::kF16, DType::kBF16, DType::kF32},
                                           {ceil_div(module.cols(), group.cols), module.rows()});
  return {std::min(group.cols, module.cols()), {}, read_scales(scales)};
}

}  // namespace graft
