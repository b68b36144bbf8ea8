#pragma once

#include <optional>
#include <vector>

#include "checkpoint/config.h"

namespace graft {

struct RopeConfig {
  std::vector<float> frequencies;  // one for each pair of channels
  float attention_factor = 1.0F;   // multiplies cosines and sines
  int max_positions = 0;
  std::vector<int> axes;  // each frequency's index into Position (M-RoPE); empty means all 0
};

struct RopeDefaults {
  double theta = 1e4;
  const char* theta_key = "rope_theta";  // theta's key outside the RoPE object
  // The default partial_rotary_factor. Unset if the family always rotates the whole head.
  std::optional<double> share;
};

// The decoder's RoPE object, rope_scaling or rope_parameters. Empty if there is neither.
Config find_rope_object(const Config& config);

// Reads the RoPE settings from `object` and its enclosing `config`. Both functions throw
// CheckpointError.
RopeConfig read_rope_config(const Config& config, const Config& object, int head_dim,
                            int max_position_embeddings, const RopeDefaults& defaults);

}  // namespace graft
