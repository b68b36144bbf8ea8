#include "vision/qwen_processor.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "graft/errors.h"
#include "vision/tower_config.h"

namespace graft {
namespace {

// The token grid of Qwen's smart_resize: each side is rounded to a multiple of `unit` pixels, or
// rescaled first if the area would be outside [min_pixels, max_pixels].
Size qwen_grid(Size image, int unit, int min_pixels, int max_pixels) {
  const auto each_side = [&](auto rule) {
    return Size{static_cast<int>(rule(image.width)), static_cast<int>(rule(image.height))};
  };
  const Size nearest = each_side([&](int side) { return std::nearbyint(ratio(side, unit)); });
  if ((nearest * unit).area() > max_pixels) {
    const double shrink = std::sqrt(ratio(image.area(), max_pixels));
    return each_side([&](int side) { return std::max(1.0, std::floor(side / shrink / unit)); });
  }
  if ((nearest * unit).area() < min_pixels) {
    const double grow = std::sqrt(ratio(min_pixels, image.area()));
    return each_side([&](int side) { return std::ceil(side * grow / unit); });
  }
  return nearest;
}

}  // namespace

TilePlan plan_qwen(ProcessorSettings& settings, const PatchShape& shape, Size image) {
  TilePlan plan = start_plan(settings, clip_defaults());
  settings.require_equal({"patch_size"}, shape.patch_size);
  settings.require_equal({"merge_size"}, shape.block_size);
  const int min_pixels = settings.get_between(
      {"min_pixels", "size.shortest_edge", "size.min_pixels"}, 56 * 56, 1, kMaxEnlargedPixels);
  const int max_pixels = settings.get_between(
      {"max_pixels", "size.longest_edge", "size.max_pixels"}, 28 * 28 * 1280, 1, kMaxInt);
  const int unit = shape.token_size();
  const bool resizes = settings.get({"do_resize"}, true);
  plan.grid = resizes ? qwen_grid(image, unit, min_pixels, max_pixels) : image / unit;
  if (!resizes && plan.grid * unit != image) {
    throw RequestError(fmt::format(
        "do_resize is false, but the sides of {} by {} pixels are not multiples of {}. Remove it.",
        image.width, image.height, unit));
  }
  plan.views = {{plan.grid * unit}};
  plan.info = {repeat("<|image_pad|>", plan.grid.area()), plan.grid.area()};
  return plan;
}

ImageTokens read_qwen_tokens(const Config& root) {
  return {"<|image_pad|>", "<|image_pad|>", root.find<int>("image_token_id"),
          "<|vision_start|><|image_pad|><|vision_end|>"};
}

Processor make_qwen_processor(const VisionParts& parts, const Config& config,
                              int default_patch_size) {
  const PatchShape shape{read_patch_size(config, default_patch_size),
                         read_block_size(config, "spatial_merge_size", 2)};
  return {plan_qwen, shape, ProcessorSettings::read(parts.side_configs), parts.mm_processor_kwargs};
}

}  // namespace graft
