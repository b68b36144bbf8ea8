#pragma once

#include <optional>

#include "layers/norms.h"
#include "layers/step.h"
#include "modules/module_table.h"

namespace graft {

class Embedding {
 public:
  // With `norm_eps`, each row is RMS-normalized before an adapter's delta is added, as in PEFT.
  Embedding(const WeightScope& scope, int num_tokens, int width,
            std::optional<float> norm_eps = {});
  explicit Embedding(const Module& module) : module_(&module) {}

  [[nodiscard]] const Module& module() const { return *module_; }

  // A token may be a token_in_slot(), unless its adapter has_token_rows().
  Tensor operator()(const Rows& rows, std::span<const TokenId> all_tokens) const;
  // Whether the two segments' adapters leave every row of the table the same.
  [[nodiscard]] bool is_same_for(const Segment& a, const Segment& b) const;

 private:
  const Module* module_;
  std::optional<PlainRmsNorm> norm_;
};

}  // namespace graft
