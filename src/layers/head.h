#pragma once

#include "layers/linear.h"

namespace graft {

// The linear layer that gives logits. An adapter may have rows of its own for some tokens.
class Head {
 public:
  explicit Head(const Module& module) : linear_(module) {}

  Tensor operator()(const Rows& rows, Tensor x) const {
    const Tensor logits = linear_(rows, x);
    for (const Segment& segment : rows.segments) {
      const ModuleOverride& change = segment.override_of(linear_.module());
      if (!change.token_weight) continue;
      const Tensor own =
          multiply(*rows.backend, x.slice(segment.begin, segment.end), *change.token_weight);
      rows.backend->scatter_columns(own, change.token_ids,
                                    logits.slice(segment.begin, segment.end));
    }
    return logits;
  }

 private:
  Linear linear_;
};

}  // namespace graft
