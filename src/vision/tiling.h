#pragma once

#include <array>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "vision/resize.h"
#include "vision/settings.h"

// How each family's processor cuts an image. This is geometry alone, and reads no pixel.

namespace graft {

// For each channel, a lookup table from 8-bit level to the normalized value that the tower gets.
using PixelValues = std::array<std::array<float, 256>, kNumChannels>;

// The geometry of a tower's input.
struct PatchShape {
  int patch_size = 0;  // in pixels
  int block_size = 0;  // the side, in patches, of the square that becomes one token
  int tile_size = 0;   // in pixels; where tiles may have any shape, the maximum side

  [[nodiscard]] int token_size() const { return patch_size * block_size; }
  [[nodiscard]] Size tile() const { return {tile_size, tile_size}; }
  [[nodiscard]] int patches_per_token() const { return block_size * block_size; }
  [[nodiscard]] int patches_per_tile() const { return (tile() / patch_size).area(); }
  [[nodiscard]] int tokens_per_tile() const { return (tile() / token_size()).area(); }
};

// The image, or a part of it, resized and cut into tiles in raster order. Padding is black.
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
  Size grid;  // the token grid, in families whose RoPE positions depend on it
};

// A planner reads all of its settings whatever the image, so that unread keys can be reported. It
// throws CheckpointError for a bad setting, and RequestError for a bad image.
using Planner = TilePlan (*)(ProcessorSettings& settings, const PatchShape& shape, Size image);

// Each is defined beside its family's vision tower.
TilePlan plan_qwen(ProcessorSettings& settings, const PatchShape& shape, Size image);
TilePlan plan_llama4(ProcessorSettings& settings, const PatchShape& shape, Size image);
TilePlan plan_internvl_chat(ProcessorSettings& settings, const PatchShape& shape, Size image);
TilePlan plan_internvl(ProcessorSettings& settings, const PatchShape& shape, Size image);
TilePlan plan_gemma3(ProcessorSettings& settings, const PatchShape& shape, Size image);
TilePlan plan_gemma4(ProcessorSettings& settings, const PatchShape& shape, Size image);
TilePlan plan_gemma4_unified(ProcessorSettings& settings, const PatchShape& shape, Size image);
TilePlan plan_mistral3(ProcessorSettings& settings, const PatchShape& shape, Size image);

// What the planners share.

// These bound the memory that a request's settings can ask for.
inline constexpr int kMaxTiles = 256;
inline constexpr int kMaxEnlargedPixels = 1 << 24;
inline constexpr int kMaxInt = std::numeric_limits<int>::max();

// A processor's default pixel settings, for keys that its config files omit.
struct PixelDefaults {
  Filter filter = Filter::kBicubic;
  std::vector<double> mean = {0.5};
  std::vector<double> deviation = {0.5};
  bool normalizes = true;
  bool rounds_to_bfloat16 = false;
};

PixelDefaults clip_defaults();

// A plan with its resampling filter and pixel values, and no views yet.
TilePlan start_plan(ProcessorSettings& settings, const PixelDefaults& defaults);

// These fail if the settings turn resizing off, or name another tile size than the tower's.
void require_resizing(ProcessorSettings& settings);
void require_tile_size(ProcessorSettings& settings, const PatchShape& shape);

// Every grid with a number of tiles in that range, sorted by that number and then by columns.
std::vector<Size> grids_between(int min_tiles, int max_tiles);

std::string repeat(std::string_view text, int count);
double ratio(int numerator, int denominator);

}  // namespace graft
