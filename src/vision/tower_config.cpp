#include "vision/tower_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <vector>

namespace graft {
namespace {

// These limits keep every size that a planner derives from overflowing.
constexpr int kMaxPatchSize = 64;
constexpr int kMaxBlockSize = 16;
constexpr int kMaxTileSize = 2048;

}  // namespace

Config vision_config_of(const Config& root) {
  return root.child("vision_config").value_or(Config::parse("{}", root.file_name()));
}

TowerSizes read_tower_sizes(const Config& config, const TowerDefaults& defaults) {
  const int hidden_size = read_square_size(config, defaults.size_key, defaults.hidden_size);
  const int num_heads = read_square_size(config, defaults.heads_key, defaults.num_heads, kMaxCount);
  if (hidden_size % num_heads != 0) {
    config.fail(defaults.heads_key,
                fmt::format("is {}, which does not divide the hidden size of {}. Correct it.",
                            num_heads, hidden_size));
  }
  return {hidden_size,
          defaults.intermediate_size
              ? read_square_size(config, "intermediate_size", *defaults.intermediate_size)
              : 0,
          read_square_size(config, defaults.layers_key, defaults.num_layers, kMaxCount),
          {num_heads, num_heads, hidden_size / num_heads}};
}

int read_patch_size(const Config& config, int fallback) {
  return read_square_size(config, "patch_size", fallback, kMaxPatchSize);
}

int read_block_size(const Config& config, const char* key, int fallback) {
  return read_square_size(config, key, fallback, kMaxBlockSize);
}

int read_block_ratio(const Config& config, const char* key) {
  const double side = 1 / config.get(key, 0.5);
  if (side < 1 || side > kMaxBlockSize || side != std::floor(side)) {
    config.fail(key, "must be one over a small whole number, such as 0.5. Correct it.");
  }
  return static_cast<int>(side);
}

int read_square_side(const Config& config, const char* key, int fallback) {
  const int count = read_square_size(config, key, fallback);
  const auto side = static_cast<int>(std::sqrt(count));
  if (side * side != count) {
    config.fail(key, fmt::format("is {}, but must be a square number. Correct it.", count));
  }
  return side;
}

PatchShape read_fixed_shape(const Config& config, int default_tile_size, int patch_size,
                            int block_size) {
  const int tile_size = read_square_size(config, "image_size", default_tile_size, kMaxTileSize);
  if (tile_size < patch_size || tile_size / patch_size % block_size != 0) {
    config.fail(
        "image_size",
        fmt::format("is {}, whose patches of {} pixels do not fill whole tokens. Correct it.",
                    tile_size, patch_size));
  }
  return {patch_size, block_size, tile_size};
}

void keep_selected_layers(const Config& root, const char* key, const WeightScope& layers,
                          TowerSizes& sizes) {
  int& num_layers = sizes.num_layers;
  const int index = root.get(key, -1);
  const int num_used = index < 0 ? num_layers + 1 + index : index;
  if (num_used < 0 || num_used > num_layers) {
    root.fail(key,
              fmt::format("is {}, but the tower has {} layers. Correct it.", index, num_layers));
  }
  for (; num_layers > num_used; --num_layers) {
    layers.table->skip_tree((layers / (num_layers - 1)).name,
                            fmt::format("{} picks an earlier layer", key));
  }
}

WeightScope claim_tree(ModuleTable& modules, std::initializer_list<std::string> names) {
  for (const std::string& name : names) {
    for (const std::string& whole : {name, "model." + name}) {
      if (!modules.ledger().has_module(whole)) continue;
      modules.keep_dense(whole);
      return {&modules, whole};
    }
  }
  throw CheckpointError(
      Fault::kMissingTensor, *names.begin(),
      fmt::format("{}: there is no tensor of '{}', which images need. Download the checkpoint "
                  "again, or serve only text with --language-model-only.",
                  modules.ledger().source(), *names.begin()));
}

}  // namespace graft
