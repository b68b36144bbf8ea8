#include "layers/short_conv.h"

namespace graft {

ShortConv::ShortConv(const WeightScope& scope, int hidden_size, const ConvConfig& config,
                     CachePlan& plan)
    : in_proj_(scope / "in_proj", 3 * hidden_size, hidden_size, config.has_bias),
      out_proj_(scope / "out_proj", hidden_size, hidden_size, config.has_bias),
      conv_(scope / "conv", hidden_size, config, plan) {}

Tensor ShortConv::mix(const Step& step, Tensor x, std::span<const Tensor> /*angles*/) const {
  const Rows& rows = step.rows;
  const auto part = [&](int index) { return in_proj_.columns(index * x.cols, x.cols); };
  const auto [b, c, values] = project_columns(rows, x, std::array{part(0), part(1), part(2)});
  rows.backend->activate(b, Activation::kIdentity, values);
  const Tensor out = conv_(step, b);
  rows.backend->activate(out, Activation::kIdentity, c);
  return out;
}

}  // namespace graft
