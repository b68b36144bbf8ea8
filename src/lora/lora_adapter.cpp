#include "lora/lora_adapter.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace graft {

LoraAdapter::LoraAdapter(const ModuleTable& model, ModuleOverrides overrides, Digest digest,
                         AdapterInfo info, Invocation invocation)
    : model_identity_(model.identity()),
      overrides_(std::move(overrides)),
      replaces_matrices_(std::ranges::any_of(
          overrides_, [](const auto& entry) { return entry.second.weight != nullptr; })),
      digest_(digest),
      info_(std::move(info)),
      invocation_(std::move(invocation)) {}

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
