#pragma once

#include <optional>
#include <vector>

#include "checkpoint/config.h"
#include "layers/paged_attention.h"
#include "layers/rope.h"

namespace graft {

// What transformers assumes, family by family, for a key that config.json leaves out.
struct DecoderDefaults {
  int vocab_size;
  int intermediate_size;
  int max_position_embeddings;
  std::optional<int> num_key_value_heads;  // unset: as many as heads
  std::optional<int> head_dim;             // unset: hidden size over heads
};

// A Llama-like decoder. The members after `rope` are for a family to set.
struct DecoderConfig {
  int vocab_size = 0;
  int hidden_size = 0;
  int intermediate_size = 0;
  int num_layers = 0;
  HeadShape heads;
  float rms_norm_eps = 0.0F;
  bool tie_word_embeddings = false;
  RopeConfig rope;

  bool qkv_bias = false;
  bool o_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;
  std::vector<std::optional<int>> windows;  // for each layer
};

// These throw CheckpointError.
DecoderConfig read_decoder_config(const Config& config, const DecoderDefaults& defaults);

// `sliding_window`, which is 4096 if absent and off if null.
std::optional<int> read_sliding_window(const Config& config);

// Gives `window` to the layers that `layer_types` marks as sliding, or without that list to those
// from `first_sliding_layer` on.
void assign_windows(const Config& config, std::optional<int> window, int first_sliding_layer,
                    DecoderConfig& decoder);

}  // namespace graft
