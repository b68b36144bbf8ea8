#pragma once

#include <array>
#include <optional>
#include <vector>

#include "vision/resize.h"
#include "vision/settings.h"

// How each family's processor cuts an image. This is geometry alone, and reads no pixel.

namespace graft {

// For each channel, what the tower sees for each level.
using PixelValues = std::array<std::array<float, 256>, kNumChannels>;

// What a tower takes.
struct PatchShape {
  int patch_size = 0;  // in pixels
  int block_size = 0;  // the side, in patches, of the square that becomes one token
  int tile_size = 0;   // in pixels; where tiles may have any shape, the limit of a side

  [[nodiscard]] int token_size() const { return patch_size * block_size; }
  [[nodiscard]] Size tile() const { return {tile_size, tile_size}; }
  [[nodiscard]] int patches_per_token() const { return block_size * block_size; }
  [[nodiscard]] int patches_per_tile() const { return (tile() / patch_size).area(); }
  [[nodiscard]] int tokens_per_tile() const { return (tile() / token_size()).area(); }
};

// The image, or a part of it, resized and cut row by row into tiles. Black fills what is left.
struct View {
  Size resized;
  Size tile = resized;
  Size grid = {1, 1};
  std::optional<Box> part;
};

struct TilePlan {
  std::vector<View> views;
  Filter filter = Filter::kBicubic;
  PixelValues values{};
  ImageInfo info;
  Size grid;  // of the tokens, in families whose positions follow it
};

// Each reads all of its settings, whatever the image. It throws CheckpointError for a setting, and
// RequestError for an image.
using Planner = TilePlan (*)(ProcessorSettings& settings, const PatchShape& shape, Size image);

TilePlan plan_qwen3_5(ProcessorSettings& settings, const PatchShape& shape, Size image);
TilePlan plan_llama4(ProcessorSettings& settings, const PatchShape& shape, Size image);
TilePlan plan_internvl_chat(ProcessorSettings& settings, const PatchShape& shape, Size image);
TilePlan plan_internvl(ProcessorSettings& settings, const PatchShape& shape, Size image);
TilePlan plan_gemma3(ProcessorSettings& settings, const PatchShape& shape, Size image);
TilePlan plan_gemma4(ProcessorSettings& settings, const PatchShape& shape, Size image);

}  // namespace graft
