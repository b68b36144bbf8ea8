#pragma once

#include <vector>

#include "layers/linear.h"
#include "layers/parameter.h"

namespace graft {

struct ExpertsConfig {
  ExpertsForm form;
  RouterSpec router;
  Gating gating;
};

// A linear layer that picks experts. It is never quantized at load time.
class Router {
 public:
  Router(const WeightScope& scope, const ExpertsConfig& config, bool has_bias = false);

  [[nodiscard]] const Module& module() const { return linear_.module(); }

  // The logits.
  Tensor operator()(const Rows& rows, Tensor x) const { return linear_(rows, x); }

 private:
  Linear linear_;
};

// MLPs, of which each row uses a few. Rows are grouped by expert, so that a step reads each
// expert's weights once. A row's results are summed in the order of its picks.
class Experts {
 public:
  // Vectors with a value for each expert, as in ExpertSegment.
  struct Adjustments {
    std::optional<Parameter> expert_scales;
    std::optional<Parameter> selection_bias;
  };

  Experts(const WeightScope& scope, const ExpertsConfig& config,
          const Adjustments& adjustments = {});

  // As Block::readers.
  [[nodiscard]] std::vector<const Module*> readers() const;

  // `logits` are the router's.
  Tensor operator()(const Rows& rows, Tensor x, Tensor logits) const;

 private:
  ExpertsConfig config_;
  Adjustments adjustments_;
  const ExpertLayer* layer_;
};

}  // namespace graft
