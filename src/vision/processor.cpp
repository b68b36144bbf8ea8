#include "vision/processor.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

#include "graft/errors.h"

namespace graft {
namespace {

void check_pixels(const Pixels& pixels) {
  // These keep every size that a planner derives within an int.
  constexpr std::size_t kMaxPixels = std::size_t{1} << 28;
  constexpr int kMaxAspect = 200;
  const int shorter = std::min(pixels.width, pixels.height);
  const int longer = std::max(pixels.width, pixels.height);
  if (shorter < 1 || product(shorter, longer) > kMaxPixels ||
      std::cmp_greater(longer, product(shorter, kMaxAspect))) {
    throw RequestError(fmt::format(
        "pixels: there are {} by {}, but an image must have 1 to {}, and no side more than {} "
        "times the other. Crop or resize it.",
        pixels.width, pixels.height, kMaxPixels, kMaxAspect));
  }
  const std::size_t size_bytes = product(shorter, longer, kNumChannels);
  if (pixels.rgb.size() != size_bytes) {
    throw RequestError(
        fmt::format("pixels: there are {} bytes, but {} by {} pixels take {}. Pass 8-bit RGB.",
                    pixels.rgb.size(), pixels.width, pixels.height, size_bytes));
  }
}

void append_tiles(const Pixels& pixels, const View& view, Filter filter,
                  std::vector<Bitmap>& tiles) {
  const Bitmap resized = view.part ? resize(crop(pixels, *view.part).view(), view.resized, filter)
                                   : resize(pixels, view.resized, filter);
  for (int row = 0; row < view.grid.height; ++row) {
    for (int column = 0; column < view.grid.width; ++column) {
      tiles.push_back(
          crop(resized.view(), {column * view.tile.width, row * view.tile.height, view.tile}));
    }
  }
}

}  // namespace

Processor::Processor(Planner planner, const PatchShape& shape,
                     std::optional<ProcessorSettings> stored,
                     const std::string& mm_processor_kwargs)
    : planner_(planner), shape_(shape), settings_(std::move(stored)) {
  if (!settings_) return;
  // Plan a dummy image, so that bad settings fail at load and not in a request.
  const Size trial{shape.token_size(), shape.token_size()};
  try {
    std::ignore = plan(trial, mm_processor_kwargs);
    settings_->override_with(mm_processor_kwargs);
  } catch (const Error& error) {
    std::ignore = plan(trial, "");
    throw OptionError(error.what());
  }
}

TilePlan Processor::plan(Size image, const std::string& mm_processor_kwargs) const {
  if (!settings_) {
    throw RequestError(
        "the checkpoint has no preprocessor_config.json, so images cannot be prepared. Copy it "
        "from the original model.");
  }
  ProcessorSettings settings = *settings_;
  settings.override_with(mm_processor_kwargs);
  TilePlan result = planner_(settings, shape_, image);
  settings.require_all_read();
  return result;
}

std::optional<Size> Processor::largest_tile(int max_tokens) const {
  constexpr int kMaxSide = 1 << 14;  // as check_pixels allows
  const int unit = shape_.token_size();
  const int side =
      std::min(static_cast<int>(std::ceil(std::sqrt(max_tokens))), kMaxSide / unit) * unit;
  try {
    const auto tile_area = [](const View& view) { return view.tile.area(); };
    return std::ranges::max(plan({side, side}, "").views, {}, tile_area).tile;
  } catch (const RequestError&) {
    return std::nullopt;
  }
}

Tiling Processor::operator()(const Pixels& pixels, const std::string& mm_processor_kwargs) const {
  check_pixels(pixels);
  TilePlan planned;
  try {
    planned = plan({pixels.width, pixels.height}, mm_processor_kwargs);
  } catch (const CheckpointError& error) {
    throw RequestError(error.what());
  }
  Tiling tiling{{}, planned.values, std::move(planned.info), planned.grid};
  for (const View& view : planned.views) append_tiles(pixels, view, planned.filter, tiling.tiles);
  return tiling;
}

}  // namespace graft
