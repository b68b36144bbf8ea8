#pragma once

#include "layers/blocks.h"
#include "layers/causal_conv.h"
#include "layers/linear.h"

namespace graft {

// A short convolution between two gates: C * conv(B * x), where in_proj gives B, C and x.
class ShortConv final : public TokenMixer {
 public:
  // The projections have biases if the convolution has one.
  ShortConv(const WeightScope& scope, int hidden_size, const ConvConfig& config, CachePlan& plan);

  [[nodiscard]] std::vector<const Module*> readers() const override { return {&in_proj_.module()}; }
  [[nodiscard]] Tensor mix(const Step& step, Tensor x,
                           std::span<const Tensor> angles) const override;
  [[nodiscard]] Tensor project(const Rows& rows, Tensor mixed) const override {
    return out_proj_(rows, mixed);
  }

 private:
  Linear in_proj_, out_proj_;
  CausalConv conv_;
};

}  // namespace graft
