#include <algorithm>
#include <array>
#include <cmath>

#include "graft/errors.h"
#include "vision/tiling.h"

// Gemma 4's two processors, which resize alike.

namespace graft {
namespace {

// The largest grid of at most `max_tokens` tokens that keeps the image's aspect ratio.
Size gemma4_grid(Size image, int unit, int max_tokens) {
  const double scale = std::sqrt(static_cast<double>(max_tokens) * unit * unit / image.area());
  const Size grid{static_cast<int>(scale * image.width / unit),
                  static_cast<int>(scale * image.height / unit)};
  if (grid.height == 0) return {std::min(image.width / image.height, max_tokens), 1};
  if (grid.width == 0) return {1, std::min(image.height / image.width, max_tokens)};
  return grid;
}

TilePlan plan_soft_tokens(ProcessorSettings& settings, const PatchShape& shape, Size image) {
  TilePlan plan = start_plan(settings, {.mean = {0}, .deviation = {1}, .normalizes = false});
  require_resizing(settings);
  const int max_tokens = settings.get({"max_soft_tokens"}, 280);
  if (std::ranges::count(std::array{70, 140, 280, 560, 1120}, max_tokens) == 0) {
    settings.fail({"max_soft_tokens"}, "must be 70, 140, 280, 560 or 1120. Choose one of those.");
  }
  const Size grid = gemma4_grid(image, shape.token_size(), max_tokens);
  if (std::max(grid.width, grid.height) * shape.token_size() > shape.tile_size) {
    throw RequestError("the image is too long for the tower's positions. Lower max_soft_tokens.");
  }
  plan.views = {{grid * shape.token_size()}};
  plan.info = {"<|image>" + repeat("<|image|>", grid.area()) + "<image|>", grid.area()};
  return plan;
}

}  // namespace

TilePlan plan_gemma4(ProcessorSettings& settings, const PatchShape& shape, Size image) {
  settings.require_equal({"patch_size"}, shape.patch_size);
  settings.require_equal({"pooling_kernel_size"}, shape.block_size);
  TilePlan plan = plan_soft_tokens(settings, shape, image);
  for (auto& channel : plan.values) {
    for (float& value : channel) value = 2 * (value - 0.5F);
  }
  return plan;
}

// The model's patch is a whole token, which the settings give as a product.
TilePlan plan_gemma4_unified(ProcessorSettings& settings, const PatchShape& shape, Size image) {
  const int side = shape.token_size();
  const int patch_size = settings.get_between({"patch_size"}, 16, 1, side);
  if (patch_size * settings.get_between({"pooling_kernel_size"}, 3, 1, side) != side) {
    settings.fail({"patch_size", "pooling_kernel_size"},
                  "gives tokens of another size than config.json does. Correct it.");
  }
  return plan_soft_tokens(settings, shape, image);
}

}  // namespace graft
