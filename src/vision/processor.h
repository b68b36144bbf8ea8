#pragma once

#include <optional>
#include <string>
#include <vector>

#include "vision/tiling.h"

namespace graft {

// What a family's processor makes of an image.
struct Tiling {
  // The tower sees each alone. Their features, in order, are the image's.
  std::vector<Bitmap> tiles;
  PixelValues values;
  ImageInfo info;
  Size grid;
};

// Resizes and cuts images as transformers' processor of a family does.
class Processor {
 public:
  // Throws CheckpointError for the stored settings, and OptionError for the JSON text that
  // overrides them. With none stored, the model still serves text, and only images are refused.
  Processor(Planner planner, const PatchShape& shape, std::optional<ProcessorSettings> stored,
            const std::string& mm_processor_kwargs);

  [[nodiscard]] const PatchShape& shape() const { return shape_; }

  // Throws RequestError.
  Tiling operator()(const Pixels& pixels, const std::string& mm_processor_kwargs) const;
  // The largest tile of a square image of about `max_tokens`. Unset if no such image is taken.
  [[nodiscard]] std::optional<Size> largest_tile(int max_tokens) const;

 private:
  [[nodiscard]] TilePlan plan(Size image, const std::string& mm_processor_kwargs) const;

  Planner planner_;
  PatchShape shape_;
  std::optional<ProcessorSettings> settings_;
};

}  // namespace graft
