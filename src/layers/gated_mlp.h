#pragma once

#include "layers/linear.h"

namespace graft {

// down(silu(gate(x)) * up(x))
class GatedMlp {
 public:
  GatedMlp(const WeightScope& scope, int hidden_size, int intermediate_size, bool has_bias)
      : gate_proj_(scope / "gate_proj", intermediate_size, hidden_size, has_bias),
        up_proj_(scope / "up_proj", intermediate_size, hidden_size, has_bias),
        down_proj_(scope / "down_proj", hidden_size, intermediate_size, has_bias) {}

  // `norm` is the module that makes this one's input.
  void declare_folds(ModuleTable& table, const Module& norm) const {
    table.add_fold({&norm, {&gate_proj_.module(), &up_proj_.module()}});
    table.add_fold({&up_proj_.module(), {&down_proj_.module()}});
  }

  Tensor operator()(const Rows& rows, Tensor x) const {
    const auto [gate, up] = apply_together(rows, x, gate_proj_, up_proj_);
    rows.backend->activate(gate, Activation::kSilu, up);
    return down_proj_(rows, gate);
  }

 private:
  Linear gate_proj_;
  Linear up_proj_;
  Linear down_proj_;
};

}  // namespace graft
