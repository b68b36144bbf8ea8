#pragma once

#include <memory>
#include <vector>

#include "checkpoint/config.h"
#include "layers/step.h"

namespace graft {

struct RopeConfig {
  std::vector<float> frequencies;  // one for each pair of channels
  float attention_factor = 1.0F;   // multiplies cosines and sines
  int max_positions = 0;
};

// Reads either spelling of the RoPE settings in a decoder's config. Throws CheckpointError.
RopeConfig read_rope_config(const Config& config, int head_dim, int max_position_embeddings,
                            double default_theta);

// Rotary position embeddings. The angles are the same in every layer, so a step computes them once.
class Rope {
 public:
  Rope(const RopeConfig& config, const Backend& backend)
      : frequencies_(backend.make_vector(config.frequencies)),
        width_(2 * static_cast<int>(config.frequencies.size())),
        attention_factor_(config.attention_factor) {}

  // What Backend::rotate takes.
  [[nodiscard]] Tensor angles(const Step& step) const {
    const Tensor out = step.rows.allocate(width_);
    step.rows.backend->rope_angles(step.positions, *frequencies_, {}, attention_factor_, out);
    return out;
  }

 private:
  std::unique_ptr<Vector> frequencies_;
  int width_;
  float attention_factor_;
};

}  // namespace graft
