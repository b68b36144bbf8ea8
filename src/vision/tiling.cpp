#include "vision/tiling.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <string>

#include "base/small_floats.h"
#include "graft/errors.h"

namespace graft {
namespace {

// These bound the memory that a request's settings can ask for.
constexpr int kMaxTiles = 256;
constexpr int kMaxEnlargedPixels = 1 << 24;
constexpr int kMaxInt = std::numeric_limits<int>::max();

// What a processor does to pixels where its files are silent.
struct PixelDefaults {
  Filter filter = Filter::kBicubic;
  std::vector<double> mean = {0.5};
  std::vector<double> deviation = {0.5};
  bool normalizes = true;
  bool rounds_to_bfloat16 = false;
};

PixelDefaults clip_defaults() {
  return {.mean = {0.48145466, 0.4578275, 0.40821073},
          .deviation = {0.26862954, 0.26130258, 0.27577711}};
}

std::vector<double> read_channels(ProcessorSettings& settings, std::string_view key,
                                  const std::vector<double>& fallback) {
  std::vector<double> values = settings.get({key}, fallback);
  if (values.size() == 1) values.resize(kNumChannels, double{values.front()});
  if (values.size() != kNumChannels) settings.fail({key}, "must hold 1 or 3 numbers. Correct it.");
  return values;
}

// In the types and the order of transformers' steps.
PixelValues read_values(ProcessorSettings& settings, const PixelDefaults& defaults) {
  const double factor = settings.get({"rescale_factor"}, 1.0 / 255);
  const auto mean = read_channels(settings, "image_mean", defaults.mean);
  const auto deviation = read_channels(settings, "image_std", defaults.deviation);
  const bool rescales = settings.get({"do_rescale"}, true);
  const bool normalizes = settings.get({"do_normalize"}, defaults.normalizes);
  const auto scale = static_cast<float>(rescales ? factor : 1);
  const auto inverse = static_cast<float>(rescales ? 1 / factor : 1);
  const auto rounded = [](float value) { return bf16_to_float(float_to_bf16(value)); };
  const auto value_of = [&](float level, float center, float spread) {
    if (!normalizes) return level * scale;
    if (!defaults.rounds_to_bfloat16 || !rescales) {
      return (level - center * inverse) / (spread * inverse);
    }
    return rounded(rounded(rounded(level * scale) - rounded(center)) / rounded(spread));
  };
  PixelValues values;
  for (int channel = 0; channel < kNumChannels; ++channel) {
    for (int level = 0; level < 256; ++level) {
      values[channel][level] =
          value_of(static_cast<float>(level), static_cast<float>(mean[channel]),
                   static_cast<float>(deviation[channel]));
      if (std::isfinite(values[channel][level])) continue;
      settings.fail({"image_std", "rescale_factor"}, "makes pixels infinite. Correct it.");
    }
  }
  return values;
}

TilePlan start_plan(ProcessorSettings& settings, const PixelDefaults& defaults) {
  constexpr int kBilinear = 2;
  constexpr int kBicubic = 3;
  const int resample =
      settings.get({"resample"}, defaults.filter == Filter::kBilinear ? kBilinear : kBicubic);
  if (resample != kBilinear && resample != kBicubic) {
    settings.fail({"resample"}, "must be 2 (bilinear) or 3 (bicubic). Choose one of those.");
  }
  return {.filter = resample == kBilinear ? Filter::kBilinear : Filter::kBicubic,
          .values = read_values(settings, defaults)};
}

void require_resizing(ProcessorSettings& settings) {
  if (settings.get({"do_resize"}, true)) return;
  settings.fail({"do_resize"}, "is false, but this model's images must be resized. Remove it.");
}

void require_tile_size(ProcessorSettings& settings, const PatchShape& shape) {
  require_resizing(settings);
  settings.require_equal({"size.height", "size.shortest_edge"}, shape.tile_size);
  settings.require_equal({"size.width", "size.shortest_edge"}, shape.tile_size);
}

std::string repeat(std::string_view text, int count) {
  std::string all;
  for (int i = 0; i < count; ++i) all += text;
  return all;
}

double ratio(int numerator, int denominator) {
  return static_cast<double>(numerator) / denominator;
}

// By their number of tiles, and then by their columns.
std::vector<Size> grids_between(int min_tiles, int max_tiles) {
  std::vector<Size> grids;
  for (int count = min_tiles; count <= max_tiles; ++count) {
    for (int columns = 1; columns <= count; ++columns) {
      if (count % columns == 0) grids.push_back({columns, count / columns});
    }
  }
  return grids;
}

// The nearest multiples of `unit`, unless their area is out of bounds.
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

// The grid that enlarges the image least or, if none holds it, shrinks it least.
Size llama4_grid(Size image, int tile_size, int max_tiles, bool prefers_largest) {
  const auto quotient = [](int a, int b) { return static_cast<float>(a) / static_cast<float>(b); };
  Size best;
  float best_scale = 0;
  for (const Size grid : grids_between(1, max_tiles)) {
    const float scale = std::min(quotient(grid.width * tile_size, image.width),
                                 quotient(grid.height * tile_size, image.height));
    const bool wants_larger = prefers_largest || best_scale < 1;
    if (wants_larger ? scale > best_scale : scale >= 1 && scale < best_scale) {
      best = grid;
      best_scale = scale;
    }
  }
  return best;
}

Size fit_within(Size image, Size box) {
  const double across = ratio(box.width, image.width);
  const double down = ratio(box.height, image.height);
  if (across < down) {
    return {box.width, std::clamp(static_cast<int>(image.height * across), 1, box.height)};
  }
  return {std::clamp(static_cast<int>(image.width * down), 1, box.width), box.height};
}

// The grid of the most similar shape. Of equals, the largest that the image fills more than half.
Size internvl_grid(Size image, Size tile, int min_tiles, int max_tiles) {
  Size best;
  double best_error = std::numeric_limits<double>::infinity();
  for (const Size grid : grids_between(min_tiles, max_tiles)) {
    const double error =
        std::abs(ratio(image.width, image.height) - ratio(grid.width, grid.height));
    const bool is_half_full = image.area() > 0.5 * tile.area() * grid.area();
    if (error < best_error || (error == best_error && is_half_full)) {
      best = grid;
      best_error = error;
    }
  }
  return best;
}

TilePlan with_internvl_tiles(TilePlan plan, const PatchShape& shape, Size grid,
                             bool has_thumbnail) {
  plan.views = {{grid * shape.tile_size, shape.tile(), grid}};
  int num_tiles = grid.area();
  if (has_thumbnail && num_tiles > 1) {
    plan.views.push_back({shape.tile()});
    ++num_tiles;
  }
  const int num_tokens = num_tiles * shape.tokens_per_tile();
  plan.info = {"<img>" + repeat("<IMG_CONTEXT>", num_tokens) + "</img>", num_tokens};
  return plan;
}

// Gemma 3's "pan and scan": a row or a column of crops, for an oblong image.
std::vector<Box> gemma3_crops(ProcessorSettings& settings, Size image) {
  settings.ignore_stored({"do_pan_and_scan", "pan_and_scan_min_crop_size",
                          "pan_and_scan_max_num_crops", "pan_and_scan_min_ratio_to_activate"});
  const int min_side = settings.get_between({"pan_and_scan_min_crop_size"}, 256, 1, kMaxInt);
  const int max_crops = settings.get_between({"pan_and_scan_max_num_crops"}, 4, 1, kMaxTiles);
  const double min_aspect = settings.get({"pan_and_scan_min_ratio_to_activate"}, 1.2);
  const int longer = std::max(image.width, image.height);
  const int shorter = std::min(image.width, image.height);
  const double aspect = ratio(longer, shorter);
  if (!settings.get({"do_pan_and_scan"}, false) || aspect < min_aspect) return {};
  const int wanted = std::min(longer / min_side, static_cast<int>(std::lround(aspect)));
  const int step = ceil_div(longer, std::min(max_crops, std::max(2, wanted)));
  if (std::min(step, shorter) < min_side) return {};
  std::vector<Box> crops;
  for (int start = 0; start < longer; start += step) {
    const int length = std::min(step, longer - start);
    crops.push_back(image.width >= image.height ? Box{start, 0, {length, shorter}}
                                                : Box{0, start, {shorter, length}});
  }
  return crops;
}

// As many tokens as allowed, in the image's shape.
Size gemma4_grid(Size image, int unit, int max_tokens) {
  const double scale = std::sqrt(static_cast<double>(max_tokens) * unit * unit / image.area());
  const Size grid{static_cast<int>(scale * image.width / unit),
                  static_cast<int>(scale * image.height / unit)};
  if (grid.height == 0) return {std::min(image.width / image.height, max_tokens), 1};
  if (grid.width == 0) return {1, std::min(image.height / image.width, max_tokens)};
  return grid;
}

}  // namespace

TilePlan plan_qwen3_5(ProcessorSettings& settings, const PatchShape& shape, Size image) {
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

TilePlan plan_llama4(ProcessorSettings& settings, const PatchShape& shape, Size image) {
  TilePlan plan = start_plan(settings, {.filter = Filter::kBilinear, .rounds_to_bfloat16 = true});
  require_tile_size(settings, shape);
  const int max_tiles = settings.get_between({"max_patches"}, 16, 1, kMaxTiles);
  const bool fills_grid = settings.get({"resize_to_max_canvas"}, false);
  const Size grid = llama4_grid(image, shape.tile_size, max_tiles, fills_grid);
  Size box = grid * shape.tile_size;
  if (!fills_grid) {
    box = {std::clamp(image.width, shape.tile_size, box.width),
           std::clamp(image.height, shape.tile_size, box.height)};
  }
  plan.views = {{fit_within(image, box), shape.tile(), grid}};
  const std::string run = repeat("<|patch|>", shape.tokens_per_tile());
  plan.info = {"<|image_start|>", shape.tokens_per_tile()};
  if (grid.area() > 1) {
    plan.views.push_back({shape.tile()});
    const std::string row = repeat(run + "<|tile_x_separator|>", grid.width - 1) + run;
    plan.info.text += repeat(row + "<|tile_y_separator|>", grid.height);
    plan.info.num_tokens *= grid.area() + 1;
  }
  plan.info.text += "<|image|>" + run + "<|image_end|>";
  return plan;
}

// Its settings are in config.json. Its preprocessor_config.json describes a crop that is never
// done.
TilePlan plan_internvl_chat(ProcessorSettings& settings, const PatchShape& shape, Size image) {
  const PixelDefaults image_net{.mean = {0.485, 0.456, 0.406}, .deviation = {0.229, 0.224, 0.225}};
  settings.require_equal({"force_image_size"}, shape.tile_size);
  const int max_tiles = settings.get_between({"max_dynamic_patch"}, 6, 1, kMaxTiles);
  const int min_tiles = settings.get_between({"min_dynamic_patch"}, 1, 1, max_tiles);
  const Size grid = settings.get({"dynamic_image_size"}, false)
                        ? internvl_grid(image, shape.tile(), min_tiles, max_tiles)
                        : Size{1, 1};
  return with_internvl_tiles(start_plan(settings, image_net), shape, grid,
                             settings.get({"use_thumbnail"}, false));
}

TilePlan plan_internvl(ProcessorSettings& settings, const PatchShape& shape, Size image) {
  require_tile_size(settings, shape);
  settings.ignore_stored({"crop_to_patches"});
  const int max_tiles = settings.get_between({"max_patches"}, 12, 1, kMaxTiles);
  const int min_tiles = settings.get_between({"min_patches"}, 1, 1, max_tiles);
  const Size grid = settings.get({"crop_to_patches"}, true)
                        ? internvl_grid(image, shape.tile(), min_tiles, max_tiles)
                        : Size{1, 1};
  return with_internvl_tiles(start_plan(settings, clip_defaults()), shape, grid, true);
}

TilePlan plan_gemma3(ProcessorSettings& settings, const PatchShape& shape, Size image) {
  TilePlan plan = start_plan(settings, {.filter = Filter::kBilinear});
  require_tile_size(settings, shape);
  plan.views = {{shape.tile()}};
  const std::string one = fmt::format("\n\n<start_of_image>{}<end_of_image>\n\n",
                                      repeat("<image_soft_token>", shape.tokens_per_tile()));
  const std::vector<Box> crops = gemma3_crops(settings, image);
  for (const Box& crop : crops) plan.views.push_back({.resized = shape.tile(), .part = crop});
  const auto num_crops = static_cast<int>(crops.size());
  plan.info = {one, (1 + num_crops) * shape.tokens_per_tile()};
  if (num_crops > 0) {
    plan.info.text = fmt::format(
        "Here is the original image {} and here are some crops to help you see better{}", one,
        repeat(" " + one, num_crops));
  }
  return plan;
}

TilePlan plan_gemma4(ProcessorSettings& settings, const PatchShape& shape, Size image) {
  TilePlan plan = start_plan(settings, {.mean = {0}, .deviation = {1}, .normalizes = false});
  for (auto& channel : plan.values) {
    for (float& value : channel) value = 2 * (value - 0.5F);
  }
  require_resizing(settings);
  settings.require_equal({"patch_size"}, shape.patch_size);
  settings.require_equal({"pooling_kernel_size"}, shape.block_size);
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

}  // namespace graft
