#pragma once

#include "layers/step.h"
#include "modules/module_table.h"

namespace graft {

class Embedding {
 public:
  Embedding(const WeightScope& scope, int num_tokens, int width)
      : Embedding(scope.table->add_embedding(scope.name, num_tokens, width)) {}
  explicit Embedding(const Module& module) : module_(&module) {}

  [[nodiscard]] const Module& module() const { return *module_; }

  // A token may be a token_in_slot(), unless its adapter has_token_rows().
  Tensor operator()(const Rows& rows, std::span<const TokenId> all_tokens) const;

 private:
  const Module* module_;
};

}  // namespace graft
