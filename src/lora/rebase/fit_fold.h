#pragma once

#include <span>
#include <vector>

#include "modules/module_table.h"

namespace graft {

// Estimates a fold's channel scales by comparing the first rows of its first target in the original
// model and in the served checkpoint.
class FoldSample {
 public:
  // Takes as many rows as `original` has.
  FoldSample(const Fold& fold, const CanonicalWeight& original, const CanonicalWeight& served);

  struct Fit {
    std::vector<float> scales;  // positive, one for each of the fold's channels
    bool is_noise = true;       // whether the scales equal 1 within their estimation error
  };

  // The least-squares s in served = original * s, over the weights that were not clipped.
  [[nodiscard]] Fit fit() const;

  // The norm of served - original * s, over the norm of served.
  [[nodiscard]] double residual(std::span<const float> scales) const;
  // The residual that quantization error alone would give.
  [[nodiscard]] double rounding_residual() const { return rounding_residual_; }

 private:
  struct Pair {
    float original;
    float served;
    // The minimum and maximum served weight in this weight's quantization group.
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
