#pragma once

#include <span>
#include <vector>

#include "modules/module_table.h"

namespace graft {

// The leading rows of a fold's first target, in the original and as served.
class FoldSample {
 public:
  // Takes as many rows as `original` has.
  FoldSample(const Fold& fold, const CanonicalWeight& original, const CanonicalWeight& served);

  struct Fit {
    std::vector<float> scales;  // positive, one for each output of the fold's source
    bool is_noise = true;       // whether they differ from 1 by no more than their own error
  };

  // The least-squares s in served = original * s, over the weights that were not clipped.
  [[nodiscard]] Fit fit() const;

  // The norm of served - original * s, over the norm of served.
  [[nodiscard]] double residual(std::span<const float> scales) const;
  // What rounding alone would make of that.
  [[nodiscard]] double rounding_residual() const { return rounding_residual_; }

 private:
  struct Pair {
    float original;
    float served;
    // The served extremes of the group of weights that share this one's scale.
    float low;
    float high;
    int channel;
  };

  [[nodiscard]] Fit refit(std::span<const float> guess) const;

  int num_channels_;
  std::vector<Pair> pairs_;
  double rounding_residual_;
};

}  // namespace graft
