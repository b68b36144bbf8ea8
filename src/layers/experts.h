#pragma once

#include <vector>

#include "layers/linear.h"
#include "layers/parameter.h"

namespace graft {

struct ExpertsConfig {
  int num_experts = 0;
  int num_picks = 0;  // for each token
  int hidden_size = 0;
  int intermediate_size = 0;
  Activation activation = Activation::kSilu;
  RouterScore score = RouterScore::kSoftmaxOfPicked;
  // Whether the router's weight multiplies an expert's input, and not its output.
  bool weighs_inputs = false;
  // Whether fused tensors are stored [experts, inputs, outputs].
  bool fused_is_transposed = false;
};

// A linear layer that picks experts. It is never quantized at load time.
class Router {
 public:
  Router(const WeightScope& scope, const ExpertsConfig& config);

  [[nodiscard]] const Module& module() const { return linear_.module(); }

  // The logits.
  Tensor operator()(const Rows& rows, Tensor x) const { return linear_(rows, x); }

 private:
  Linear linear_;
};

// Gated MLPs, of which each row uses a few. Rows are grouped by expert, so that a step reads each
// expert's weights once. A row's results are summed in the order of its picks.
class Experts {
 public:
  Experts(const WeightScope& scope, const ExpertsConfig& config);

  // As Block::readers.
  [[nodiscard]] std::vector<const Module*> readers() const;

  // `logits` are the router's. If given, expert_scales[e] multiplies expert e's routing weight.
  Tensor operator()(const Rows& rows, Tensor x, Tensor logits,
                    const Parameter* expert_scales = nullptr) const;

 private:
  ExpertsConfig config_;
  const ExpertLayer* layer_;
};

}  // namespace graft
