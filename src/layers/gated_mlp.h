#pragma once

#include "layers/blocks.h"
#include "layers/linear.h"

namespace graft {

// down(activation(gate(x)) * up(x))
class GatedMlp final : public FeedForward {
 public:
  GatedMlp(const WeightScope& scope, int hidden_size, int intermediate_size, bool has_bias,
           Activation activation)
      : gate_proj_(scope / "gate_proj", intermediate_size, hidden_size, has_bias),
        up_proj_(scope / "up_proj", intermediate_size, hidden_size, has_bias),
        down_proj_(scope / "down_proj", hidden_size, intermediate_size, has_bias),
        activation_(activation) {
    scope.table->add_fold({&up_proj_.module(), {&down_proj_.module()}});
  }

  [[nodiscard]] std::vector<const Module*> readers() const override {
    return {&gate_proj_.module(), &up_proj_.module()};
  }

  Tensor operator()(const Rows& rows, Tensor x) const override {
    const Tensor gate = rows.allocate(gate_proj_.module().rows);
    const Tensor up = rows.allocate(gate.cols);
    std::vector<LinearOp> ops;
    plan_linear(gate_proj_.module(), rows, 0, gate, ops);
    plan_linear(up_proj_.module(), rows, 0, up, ops);
    rows.backend->gated_linear(x, ops, gate, up, activation_);
    return down_proj_(rows, gate);
  }

 private:
  Linear gate_proj_;
  Linear up_proj_;
  Linear down_proj_;
  Activation activation_;
};

}  // namespace graft
