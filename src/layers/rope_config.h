#pragma once

#include <optional>
#include <vector>

#include "checkpoint/config.h"

namespace graft {

struct RopeConfig {
  std::vector<float> frequencies;  // one for each pair of channels
  float attention_factor = 1.0F;   // multiplies cosines and sines
  int max_positions = 0;
  std::vector<int> axes;  // of Position, for each frequency; empty if all follow the first
};

struct RopeDefaults {
  double theta = 1e4;
  const char* theta_key = "rope_theta";  // beside the object
  // The share of each head that turns. Unset if the family always turns all of it.
  std::optional<double> share;
};

// The object that holds a decoder's RoPE settings, in either spelling; empty if there is none.
Config find_rope_object(const Config& config);

// Reads the settings in `object`, and those beside it in `config`. Both throw CheckpointError.
RopeConfig read_rope_config(const Config& config, const Config& object, int head_dim,
                            int max_position_embeddings, const RopeDefaults& defaults);

}  // namespace graft
