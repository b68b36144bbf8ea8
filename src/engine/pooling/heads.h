#pragma once

#include "models/model.h"
#include "pooling/plan.h"

namespace graft {

// Runs the layers between pooled hidden states and a task's values.
class Heads {
 public:
  // Both must outlive it, and `modules` must have its pooling().
  Heads(const Model& model, const ModuleTable& modules)
      : model_(model), specs_(model.classifiers()), own_plan_(*modules.pooling()) {}

  // `adapter` may be null.
  [[nodiscard]] const PoolingPlan& plan_of(const LoraAdapter* adapter) const {
    return adapter != nullptr ? adapter->pooling() : own_plan_;
  }
  // If not, operator() returns x, and runs no op.
  [[nodiscard]] bool has_layers(const LoraAdapter* adapter, Task task) const;

  // x has a row for each input, or for each token, and at least one.
  Tensor operator()(Backend& backend, const LoraAdapter* adapter, Task task, Tensor x) const;

 private:
  [[nodiscard]] Tensor score_by_tokens(Backend& backend, const LoraAdapter* adapter,
                                       const LabelTokens& tokens, Tensor x) const;

  const Model& model_;
  ClassifierSpecs specs_;
  const PoolingPlan& own_plan_;
};

}  // namespace graft
