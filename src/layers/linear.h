#pragma once

#include <array>

#include "layers/step.h"
#include "modules/module_table.h"

namespace graft {

// One checkpoint module: y = base(x) + delta(x) + bias, where the delta is that of the row's
// adapter.
class Linear {
 public:
  Linear(const WeightScope& scope, int outputs, int inputs, bool has_bias)
      : Linear(scope.table->add_linear(scope.name, outputs, inputs, has_bias)) {}
  explicit Linear(const Module& module) : module_(&module) {}

  Tensor operator()(const Rows& rows, Tensor x) const;

  // The op that computes this layer into a new tensor.
  [[nodiscard]] LinearOp plan(const Rows& rows) const;

 private:
  const Module* module_;
};

// Runs layers that share an input in one dispatch. Each keeps its own format and adapters.
template <class... Layers>
std::array<Tensor, sizeof...(Layers)> apply_together(const Rows& rows, Tensor x,
                                                     const Layers&... layers) {
  const std::array ops = {layers.plan(rows)...};
  rows.backend->linear(x, ops);
  return std::apply([](const auto&... op) { return std::array{op.out...}; }, ops);
}

}  // namespace graft
