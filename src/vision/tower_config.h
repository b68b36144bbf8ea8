#pragma once

#include <initializer_list>
#include <optional>
#include <string>

#include "checkpoint/config_sizes.h"
#include "layers/head_shape.h"
#include "vision/vision.h"

// What all towers read from config.json in the same way. Every failure is a CheckpointError.

namespace graft {

// A family's defaults for keys missing from vision_config, and its names for three of the keys.
struct TowerDefaults {
  int hidden_size = 0;
  std::optional<int> intermediate_size;  // unset: the family has no such key
  int num_layers = 0;
  int num_heads = 0;
  const char* layers_key = "num_hidden_layers";
  const char* heads_key = "num_attention_heads";
  const char* size_key = "hidden_size";
};

struct TowerSizes {
  int hidden_size = 0;
  int intermediate_size = 0;
  int num_layers = 0;
  HeadShape heads;
};

// An empty config if there is no vision_config, so that every value takes its default.
Config vision_config_of(const Config& root);

TowerSizes read_tower_sizes(const Config& config, const TowerDefaults& defaults);

int read_patch_size(const Config& config, int fallback);
int read_block_size(const Config& config, const char* key, int fallback);
// Reads a block's side from a key that holds its inverse, such as 0.5 for a side of 2.
int read_block_ratio(const Config& config, const char* key);
// The square root of the key's value, which must be a square number.
int read_square_side(const Config& config, const char* key, int fallback);

// For a tower whose tiles all have its image_size.
PatchShape read_fixed_shape(const Config& config, int default_tile_size, int patch_size,
                            int block_size);

// Drops the layers after the selected one. The key is a Python index into the hidden states: the
// embedding, then each layer's output.
void keep_selected_layers(const Config& root, const char* key, const WeightScope& layers,
                          TowerSizes& sizes);

// The first of `names` under which the checkpoint has tensors, with or without a "model." prefix.
// Also exempts the modules under it from quantization at load.
WeightScope claim_tree(ModuleTable& modules, std::initializer_list<std::string> names);

}  // namespace graft
