#pragma once

#include <optional>

#include "layers/linear.h"

namespace graft {

// The linear layer that gives logits. An adapter may replace the weight rows of some tokens.
class Head {
 public:
  // With a cap, tokens' logits become cap * tanh(logit / cap).
  Head(const Module& module, std::optional<float> cap) : linear_(module), cap_(cap) {}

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
    const LoraAdapter* adapter = rows.segments.front().adapter;
    if (cap_ && (adapter == nullptr || adapter->info().num_labels == 0)) {
      rows.backend->scale(logits, 1 / *cap_);
      rows.backend->activate(logits, Activation::kTanh, {});
      rows.backend->scale(logits, *cap_);
    }
    return logits;
  }

 private:
  Linear linear_;
  std::optional<float> cap_;
};

}  // namespace graft
