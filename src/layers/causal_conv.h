#pragma once

#include <optional>

#include "layers/parameter.h"

namespace graft {

struct ConvConfig {
  int width = 0;  // in tokens, at most kMaxConvWidth
  bool has_bias = false;
  std::optional<Activation> activation;
};

// A depthwise convolution over each sequence's latest tokens, which it keeps as a recurrent state.
class CausalConv {
 public:
  CausalConv(const WeightScope& scope, int channels, const ConvConfig& config, CachePlan& plan);

  // Convolves the columns of x from `first_column` on, one for each channel, into a new tensor.
  Tensor operator()(const Step& step, Tensor x, int first_column = 0) const;

 private:
  int channels_;
  std::optional<Activation> activation_;
  Parameter weight_;
  std::optional<Parameter> bias_;
  int store_;
};

}  // namespace graft
