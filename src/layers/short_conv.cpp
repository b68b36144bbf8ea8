#include "layers/short_conv.h"

namespace graft {

ShortConv::ShortConv(const WeightScope& scope, int hidden_size, const ConvConfig& config,
                     CachePlan& plan)
    : in_proj_(scope / "in_proj", 3 * hidden_size, hidden_size, config.has_bias),
      out_proj_(scope / "out_proj", hidden_size, hidden_size, config.has_bias),
      conv_(scope / "conv", hidden_size, config, plan) {}

Tensor ShortConv::mix(const Step& step, Tensor x, std::span<const Tensor> /*angles*/) const {
  const Rows& rows = step.rows;
  const Tensor projected = in_proj_(rows, x);
  const auto part = [&](int index) { return rows.columns(projected, index * x.cols, x.cols); };
  const Tensor gated = part(0);
  rows.backend->activate(gated, Activation::kIdentity, part(2));
  const Tensor out = conv_(step, gated);
  rows.backend->activate(out, Activation::kIdentity, part(1));
  return out;
}

}  // namespace graft
