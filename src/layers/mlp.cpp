#include "layers/mlp.h"

#include <string_view>

namespace graft {
namespace {

std::array<OutputColumns, 2> declare_gate_up(const WeightScope& scope, const MlpNames& names,
                                             int hidden_size, int width, bool has_bias) {
  if (std::string_view(names.gate) == names.up) {
    const Linear both(scope / names.gate, 2 * width, hidden_size, has_bias);
    return {both.columns(0, width), both.columns(width, width)};
  }
  return {Linear(scope / names.gate, width, hidden_size, has_bias).columns(),
          Linear(scope / names.up, width, hidden_size, has_bias).columns()};
}

}  // namespace

GatedMlp::GatedMlp(const WeightScope& scope, int hidden_size, int intermediate_size, bool has_bias,
                   Activation activation, const MlpNames& names)
    : gate_up_(declare_gate_up(scope, names, hidden_size, intermediate_size, has_bias)),
      down_proj_(scope / names.down, hidden_size, intermediate_size, has_bias),
      activation_(activation) {
  const OutputColumns& up = gate_up_[1];
  scope.table->add_fold(
      {.source = up.module, .targets = {&down_proj_.module()}, .first_row = up.first});
}

std::vector<const Module*> GatedMlp::readers() const { return modules_of(gate_up_); }

Tensor GatedMlp::operator()(const Rows& rows, Tensor x) const {
  const auto& [gate_columns, up_columns] = gate_up_;
  if (gate_columns.module == up_columns.module) {
    const auto [gate, up] = project_columns(rows, x, gate_up_);
    rows.backend->activate(gate, activation_, up);
    return down_proj_(rows, gate);
  }
  const Tensor gate = rows.allocate(gate_columns.count);
  const Tensor up = rows.allocate(gate.cols);
  std::vector<LinearOp> ops;
  plan_linear(*gate_columns.module, rows, 0, gate, ops);
  plan_linear(*up_columns.module, rows, 0, up, ops);
  rows.backend->gated_linear(x, ops, gate, up, activation_);
  return down_proj_(rows, gate);
}

Tensor UngatedMlp::operator()(const Rows& rows, Tensor x) const {
  const Tensor inner = rows.allocate(up_.module().rows);
  std::vector<LinearOp> ops;
  plan_linear(up_.module(), rows, 0, inner, ops);
  rows.backend->gated_linear(x, ops, inner, {}, activation_);
  return down_(rows, inner);
}

}  // namespace graft
