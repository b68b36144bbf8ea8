#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "base/digest.h"
#include "graft/adapter.h"
#include "modules/module_table.h"

namespace graft {

// What an adapter changes in one module. A null pointer changes nothing.
struct ModuleOverride {
  std::unique_ptr<Weight> lora_a;  // [rank, inputs]
  std::unique_ptr<Weight> lora_b;  // [outputs, rank]
  float scale = 0.0F;
};

// An adapter as it is served: bound to one model's modules and laid out by its backend.
class LoraAdapter final : public Adapter {
 public:
  // `overrides` has an entry for each of the model's modules.
  LoraAdapter(const ModuleTable& model, std::vector<ModuleOverride> overrides, Digest digest,
              AdapterInfo info)
      : model_identity_(model.identity()),
        overrides_(std::move(overrides)),
        digest_(digest),
        info_(std::move(info)) {}

  [[nodiscard]] const AdapterInfo& info() const override { return info_; }
  [[nodiscard]] const ModuleOverride& override_of(const Module& module) const {
    return overrides_[module.id];
  }
  // Covers all that shapes the adapter's effect, and neither its name nor its path.
  [[nodiscard]] const Digest& digest() const { return digest_; }
  [[nodiscard]] bool belongs_to(const ModuleTable& model) const {
    return model.identity() == model_identity_;
  }

 private:
  Digest model_identity_;
  std::vector<ModuleOverride> overrides_;
  Digest digest_;
  AdapterInfo info_;
};

}  // namespace graft
