#pragma once

#include <optional>

#include "layers/linear.h"

namespace graft {

// Tokens' logits are multiplied by `scale`, and then become cap * tanh(logit / cap).
struct LogitTransform {
  float scale = 1.0F;
  std::optional<float> cap;
};

// The linear layer that gives logits. An adapter may replace the weight rows of some tokens.
class Head {
 public:
  Head(const Module& module, const LogitTransform& transform)
      : linear_(module), transform_(transform) {}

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
    if (transform_.scale != 1) rows.backend->scale(logits, transform_.scale);
    if (const auto cap = transform_.cap) {
      rows.backend->scale(logits, 1 / *cap);
      rows.backend->activate(logits, Activation::kTanh, {});
      rows.backend->scale(logits, *cap);
    }
    return logits;
  }

 private:
  Linear linear_;
  LogitTransform transform_;
};

}  // namespace graft
