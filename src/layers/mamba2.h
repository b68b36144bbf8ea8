#pragma once

#include <limits>

#include "layers/blocks.h"
#include "layers/causal_conv.h"
#include "layers/linear.h"
#include "layers/norms.h"

namespace graft {

struct Mamba2Config {
  int hidden_size = 0;
  ScanShape shape;
  ConvConfig conv;
  bool has_bias = false;  // in the projections
  float eps = 0.0F;
  float min_step = 0.0F;
  float max_step = std::numeric_limits<float>::infinity();
};

// A state-space layer: a short convolution, the selective scan, a gate, and an RMS norm over each
// group of heads. Its state per sequence has a fixed size, and cannot be rolled back.
class Mamba2 final : public TokenMixer {
 public:
  Mamba2(const WeightScope& scope, const Mamba2Config& config, CachePlan& plan);

  [[nodiscard]] std::vector<const Module*> readers() const override { return {&in_proj_.module()}; }
  [[nodiscard]] Tensor mix(const Step& step, Tensor x,
                           std::span<const Tensor> angles) const override;
  [[nodiscard]] Tensor project(const Rows& rows, Tensor mixed) const override {
    return out_proj_(rows, mixed);
  }

 private:
  Mamba2Config config_;
  Linear in_proj_;  // gives the gate, then x, B and C, then dt
  Linear out_proj_;
  CausalConv conv1d_;
  Parameter a_log_, dt_bias_, d_;
  PlainRmsNorm group_norm_;
  const Module* norm_;  // one weight for all groups, applied after group_norm_
  int store_;
};

}  // namespace graft
