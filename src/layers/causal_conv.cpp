#include "layers/causal_conv.h"

#include <algorithm>

#include "layers/state_run.h"

namespace graft {

CausalConv::CausalConv(const WeightScope& scope, int channels, const ConvConfig& config,
                       CachePlan& plan)
    : channels_(channels),
      activation_(config.activation),
      weight_(scope / "weight", {channels, 1, config.width}),
      // A width of 1 keeps nothing, but a model with only empty states would get no StateSpans.
      store_(plan.add_state(std::max(1, (config.width - 1) * channels))) {
  if (config.has_bias) bias_.emplace(scope / "bias", Shape{channels});
}

Tensor CausalConv::operator()(const Step& step, Tensor x, int first_column) const {
  const Tensor out = step.rows.allocate(channels_);
  for (const StateRun& run : state_runs(step, {&weight_, bias_ ? &*bias_ : nullptr})) {
    step.rows.backend->convolve({.x = run.of(x),
                                 .taps = &weight_.of(*run.segment),
                                 .out = run.of(out),
                                 .sequences = run.spans,
                                 .bias = bias_ ? &bias_->of(*run.segment) : nullptr,
                                 .activation = activation_,
                                 .first_column = first_column},
                                step.cache->state_store(store_));
  }
  return out;
}

}  // namespace graft
