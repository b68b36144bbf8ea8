#pragma once

#include "layers/blocks.h"
#include "layers/linear.h"
#include "layers/norms.h"
#include "layers/parameter.h"

namespace graft {

struct DeltaNetConfig {
  int hidden_size = 0;
  DeltaShape shape;
  int conv_width = 0;
  Activation conv_activation = Activation::kSilu;
  float eps = 0.0F;
};

// Linear attention: a short convolution, then the gated delta rule. Its state per sequence has a
// fixed size, and cannot be rolled back to an earlier token.
class GatedDeltaNet final : public TokenMixer {
 public:
  GatedDeltaNet(const WeightScope& scope, const DeltaNetConfig& config, CachePlan& plan);

  [[nodiscard]] std::vector<const Module*> readers() const override;
  [[nodiscard]] Tensor mix(const Step& step, Tensor x,
                           std::span<const Tensor> angles) const override;
  [[nodiscard]] Tensor project(const Rows& rows, Tensor mixed) const override {
    return out_proj_(rows, mixed);
  }

 private:
  DeltaNetConfig config_;
  Linear in_proj_qkv_, in_proj_z_, in_proj_b_, in_proj_a_, out_proj_;
  Parameter conv1d_, a_log_, dt_bias_;
  RmsNorm norm_;
  int conv_store_;
  int delta_store_;
};

}  // namespace graft
