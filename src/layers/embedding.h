#pragma once

#include "layers/step.h"
#include "modules/module_table.h"

namespace graft {

class Embedding {
 public:
  Embedding(const WeightScope& scope, int num_tokens, int width)
      : module_(&scope.table->add_embedding(scope.name, num_tokens, width)) {}

  [[nodiscard]] const Module& module() const { return *module_; }

  Tensor operator()(const Step& step) const {
    const Tensor out = step.rows.allocate(module_->cols);
    step.rows.backend->embed(*module_->table, step.tokens, out);
    return out;
  }

 private:
  const Module* module_;
};

}  // namespace graft
