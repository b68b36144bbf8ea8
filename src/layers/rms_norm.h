#pragma once

#include "layers/step.h"
#include "modules/module_table.h"

namespace graft {

class RmsNorm {
 public:
  RmsNorm(const WeightScope& scope, int size, float eps)
      : module_(&scope.table->add_norm(scope.name, size)), eps_(eps) {}

  // If x is a multiple of the norm's size wide, each part, such as a head, is normalized alone.
  Tensor operator()(const Rows& rows, Tensor x) const {
    const Tensor out = rows.allocate(x.cols);
    rows.backend->rms_norm(x.split_rows(module_->rows), *module_->gain, eps_,
                           out.split_rows(module_->rows));
    return out;
  }

 private:
  const Module* module_;
  float eps_;
};

}  // namespace graft
