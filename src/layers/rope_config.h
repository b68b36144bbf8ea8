#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/config.h"

namespace graft {

struct RopeConfig {
  std::vector<float> frequencies;  // one for each pair of channels
  float attention_factor = 1.0F;   // multiplies cosines and sines
  int max_positions = 0;
  std::vector<int> axes;  // each frequency's index into Position (M-RoPE); empty means all 0
  std::string warning;    // for the log, or empty
};

struct RopeDefaults {
  double theta = 1e4;
  const char* theta_key = "rope_theta";  // theta's key outside the RoPE object
  // The default partial_rotary_factor. Unset if the family always rotates the whole head.
  std::optional<double> share;
  const char* object = "{}";  // the RoPE object, as JSON text
};

// These throw CheckpointError. Each `fallback` is JSON text, for a config that has no such object.

// The decoder's RoPE object, rope_scaling or rope_parameters.
Config find_rope_object(const Config& config, const char* fallback = "{}");
// The object of `rope_parameters` for one layer type.
Config rope_object_for(const Config& config, const char* layer_type, const char* fallback = "{}");
// That object for full_attention, which the older rope_scaling overrides key by key.
Config full_rope_object(const Config& config);

// Reads the RoPE settings from `object` and its enclosing `config`. `max_model_len` is the user's.
RopeConfig read_rope_config(const Config& config, const Config& object, int head_dim,
                            int max_position_embeddings, const RopeDefaults& defaults,
                            std::optional<int> max_model_len = {});

}  // namespace graft
