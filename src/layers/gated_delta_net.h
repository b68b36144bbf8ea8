#pragma once

#include "layers/blocks.h"
#include "layers/causal_conv.h"
#include "layers/linear.h"
#include "layers/norms.h"
#include "layers/parameter.h"

namespace graft {

struct DeltaNetConfig {
  int hidden_size = 0;
  DeltaShape shape;
  ConvConfig conv;
  float eps = 0.0F;
};

// Where the inputs of a GatedDeltaNet come from. Several may be parts of one fused module.
struct DeltaColumns {
  std::vector<OutputColumns> qkv;  // side by side, they are DeltaOp::qkv before its convolution
  OutputColumns z;                 // gates the output
  OutputColumns b;
  OutputColumns a;
};

// Linear attention: a short convolution, then the gated delta rule. Its state per sequence has a
// fixed size, and cannot be rolled back to an earlier token.
class GatedDeltaNet final : public TokenMixer {
 public:
  GatedDeltaNet(const WeightScope& scope, const DeltaNetConfig& config, const DeltaColumns& inputs,
                CachePlan& plan);

  [[nodiscard]] std::vector<const Module*> readers() const override { return modules_of(inputs_); }
  [[nodiscard]] Tensor mix(const Step& step, Tensor x,
                           std::span<const Tensor> angles) const override;
  [[nodiscard]] Tensor project(const Rows& rows, Tensor mixed) const override {
    return out_proj_(rows, mixed);
  }

 private:
  DeltaShape shape_;
  std::vector<OutputColumns> inputs_;  // the parts of qkv, then z, b and a
  Linear out_proj_;
  CausalConv conv1d_;
  Parameter a_log_, dt_bias_;
  RmsNorm norm_;
  int store_;
};

}  // namespace graft
