#include "lora/lora_adapter.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace graft {

Projection ModuleOverride::applied_to(const Module& module) const {
  return {weight ? weight.get() : module.weight.get(),
          {.lora_a = lora_a.get(),
           .lora_b = lora_b.get(),
           .scale = scale,
           .gain = gain.get(),
           .bias = bias ? bias.get() : module.bias.get()}};
}

LoraAdapter::LoraAdapter(const ModuleTable& model, ModuleOverrides overrides, Digest digest,
                         AdapterInfo info, std::shared_ptr<const PoolingPlan> pooling,
                         Invocation invocation)
    : model_identity_(model.identity()),
      overrides_(std::move(overrides)),
      replaces_matrices_(std::ranges::any_of(
          overrides_, [](const auto& entry) { return entry.second.weight != nullptr; })),
      has_token_rows_(std::ranges::any_of(
          overrides_, [](const auto& entry) { return entry.second.token_table != nullptr; })),
      digest_(digest),
      info_(std::move(info)),
      pooling_(std::move(pooling)),
      invocation_(std::move(invocation)) {
  const auto project = [&](const Module& module) { return override_of(module).applied_to(module); };
  for (const ExpertLayer& layer : model.expert_layers()) {
    banks_.push_back(changes(layer) ? model.make_bank(layer, project) : nullptr);
  }
  info_.size_bytes += bank_bytes() + (dormant() == nullptr ? 0 : dormant()->bank_bytes());
}

bool LoraAdapter::changes(const ExpertLayer& layer) const {
  const auto is_changed = [&](const Module* module) {
    if (module == nullptr) return false;
    const ModuleOverride& change = override_of(*module);
    return change.weight || change.lora_a || change.gain || change.bias;
  };
  return std::ranges::any_of(layer.experts, [&](const ExpertModules& expert) {
    return is_changed(expert.gate) || is_changed(expert.up) || is_changed(expert.down);
  });
}

std::size_t LoraAdapter::bank_bytes() const {
  std::size_t total = 0;
  for (const auto& bank : banks_) total += bank ? bank->size_bytes() : 0;
  return total;
}

const ExpertBank& LoraAdapter::bank_of(const ExpertLayer& layer) const {
  return banks_[layer.id] ? *banks_[layer.id] : *layer.bank;
}

const ModuleOverride& LoraAdapter::override_of(const Module& module) const {
  static const ModuleOverride kNone;
  const auto found = overrides_.find(module.id);
  return found == overrides_.end() ? kNone : found->second;
}

int LoraAdapter::find_start(std::span<const TokenId> prompt) const {
  if (invocation_.tokens.empty()) return 0;
  const auto last = std::find_end(prompt.begin(), prompt.end(), invocation_.tokens.begin(),
                                  invocation_.tokens.end());
  if (last == prompt.end()) return std::numeric_limits<int>::max();
  return static_cast<int>(last - prompt.begin());
}

}  // namespace graft
