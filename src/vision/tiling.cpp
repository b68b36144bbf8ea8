#include "vision/tiling.h"

#include <cmath>
#include <string>

#include "base/small_floats.h"

namespace graft {
namespace {

std::vector<double> read_channels(ProcessorSettings& settings, std::string_view key,
                                  const std::vector<double>& fallback) {
  std::vector<double> values = settings.get({key}, fallback);
  if (values.size() == 1) values.resize(kNumChannels, double{values.front()});
  if (values.size() != kNumChannels) settings.fail({key}, "must hold 1 or 3 numbers. Correct it.");
  return values;
}

// Follows the dtypes and the order of operations of transformers' rescale and normalize steps.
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

}  // namespace

PixelDefaults clip_defaults() {
  return {.mean = {0.48145466, 0.4578275, 0.40821073},
          .deviation = {0.26862954, 0.26130258, 0.27577711}};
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

std::vector<Size> grids_between(int min_tiles, int max_tiles) {
  std::vector<Size> grids;
  for (int count = min_tiles; count <= max_tiles; ++count) {
    for (int columns = 1; columns <= count; ++columns) {
      if (count % columns == 0) grids.push_back({columns, count / columns});
    }
  }
  return grids;
}

}  // namespace graft
