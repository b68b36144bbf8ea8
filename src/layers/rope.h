#pragma once

#include <memory>
#include <vector>

#include "layers/rope_config.h"
#include "layers/step.h"

namespace graft {

// Rotary position embeddings. The angles are the same in every layer, so a step computes them once.
class Rope {
 public:
  Rope(const RopeConfig& config, const Backend& backend)
      : frequencies_(backend.make_vector(config.frequencies)),
        axes_(config.axes),
        width_(2 * static_cast<int>(config.frequencies.size())),
        attention_factor_(config.attention_factor) {}

  // The cosines and sines for the step's positions, as Backend::rotate takes them.
  [[nodiscard]] Tensor angles(const Step& step) const {
    const Tensor out = step.rows.allocate(width_);
    step.rows.backend->rope_angles(step.positions, *frequencies_, axes_, attention_factor_, out);
    return out;
  }

 private:
  std::unique_ptr<Vector> frequencies_;
  std::vector<int> axes_;
  int width_;
  float attention_factor_;
};

}  // namespace graft
