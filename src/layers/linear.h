#pragma once

#include <array>
#include <span>
#include <vector>

#include "layers/step.h"
#include "modules/module_table.h"

namespace graft {

// Some of a linear module's outputs, such as the keys of a fused qkv_proj.
struct OutputColumns {
  const Module* module = nullptr;
  // Outputs [first, first + count) of each `period` outputs. A period of 0 spans the module.
  int first = 0;
  int count = 0;
  int period = 0;
};

// One checkpoint module: y = gain * (base(x) + delta(x)) + bias. The gain and the delta are those
// of the row's adapter, which may also replace the base and the bias.
class Linear {
 public:
  Linear(const WeightScope& scope, int outputs, int inputs, bool has_bias)
      : Linear(scope.table->add_linear(scope.name, outputs, inputs, has_bias)) {}
  explicit Linear(const Module& module) : module_(&module) {}

  [[nodiscard]] const Module& module() const { return *module_; }
  [[nodiscard]] OutputColumns columns() const { return columns(0, module_->rows); }
  [[nodiscard]] OutputColumns columns(int first, int count, int period = 0) const {
    return {module_, first, count, period};
  }

  Tensor operator()(const Rows& rows, Tensor x) const;

 private:
  const Module* module_;
};

// Returns x times `weight`, with no bias or adapter, as a new tensor.
Tensor multiply(Backend& backend, Tensor x, const Weight& weight);

// Appends the ops that compute `module` into `out`, for `rows`, which start at `first_row` of x.
void plan_linear(const Module& module, const Rows& rows, int first_row, Tensor out,
                 std::vector<LinearOp>& ops);

// Computes each module into a new tensor of `outs`.
void apply_linears(const Rows& rows, Tensor x, std::span<const Module* const> modules,
                   std::span<Tensor> outs);

// Runs layers that share an input in one dispatch. Each keeps its own format and adapters.
template <class... Layers>
std::array<Tensor, sizeof...(Layers)> apply_together(const Rows& rows, Tensor x,
                                                     const Layers&... layers) {
  std::array<Tensor, sizeof...(Layers)> outs;
  apply_linears(rows, x, std::array{&layers.module()...}, outs);
  return outs;
}

// The distinct modules of `parts`, in order.
std::vector<const Module*> modules_of(std::span<const OutputColumns> parts);

// Runs the parts' modules in one dispatch, and gives each part a tensor of its own. A part with no
// module gets an empty tensor.
void project_columns(const Rows& rows, Tensor x, std::span<const OutputColumns> parts,
                     std::span<Tensor> outs);

template <std::size_t kCount>
std::array<Tensor, kCount> project_columns(const Rows& rows, Tensor x,
                                           const std::array<OutputColumns, kCount>& parts) {
  std::array<Tensor, kCount> outs;
  project_columns(rows, x, parts, outs);
  return outs;
}

}  // namespace graft
