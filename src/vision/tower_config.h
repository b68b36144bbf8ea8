#pragma once

#include <initializer_list>
#include <string>

#include "checkpoint/config_sizes.h"
#include "layers/head_shape.h"
#include "vision/vision.h"

// What all towers read from config.json in the same way. Every failure is a CheckpointError.

namespace graft {

// What a family's vision_config means by leaving a key out, and how it spells two of them.
struct TowerDefaults {
  int hidden_size = 0;
  int intermediate_size = 0;
  int num_layers = 0;
  int num_heads = 0;
  const char* layers_key = "num_hidden_layers";
  const char* heads_key = "num_attention_heads";
};

struct TowerSizes {
  int hidden_size = 0;
  int intermediate_size = 0;
  int num_layers = 0;
  HeadShape heads;
};

// An absent one is empty: all of its values are the defaults.
Config vision_config_of(const Config& root);

TowerSizes read_tower_sizes(const Config& config, const TowerDefaults& defaults);

int read_patch_size(const Config& config, int fallback);
int read_block_size(const Config& config, const char* key, int fallback);
// For a key that gives the block's side as its inverse, such as 0.5.
int read_block_ratio(const Config& config, const char* key);
// The side of a square with as many cells as the key says.
int read_square_side(const Config& config, const char* key, int fallback);

// For a tower whose tiles all have its image_size.
PatchShape read_fixed_shape(const Config& config, int default_tile_size, int patch_size,
                            int block_size);

// The first of `names` under which the checkpoint has tensors, with or without "model." before it.
// Quantizing at load leaves what is there alone.
WeightScope claim_tree(ModuleTable& modules, std::initializer_list<std::string> names);

}  // namespace graft
