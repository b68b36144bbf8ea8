#pragma once

#include <optional>
#include <string>
#include <vector>

#include "vision/tiling.h"

namespace graft {

// What a family's processor makes of an image.
struct Tiling {
  // The tower encodes each tile separately. The image's features are the tiles', concatenated.
  std::vector<Bitmap> tiles;
  PixelValues values;
  ImageInfo info;
  Size grid;
};

// Resizes and cuts images as transformers' processor of a family does.
class Processor {
 public:
  // Throws CheckpointError for bad stored settings, and OptionError for bad mm_processor_kwargs.
  // Without stored settings the model still serves text, and only images are refused.
  Processor(Planner planner, const PatchShape& shape, std::optional<ProcessorSettings> stored,
            const std::string& mm_processor_kwargs);

  [[nodiscard]] const PatchShape& shape() const { return shape_; }

  // Throws RequestError.
  Tiling operator()(const Pixels& pixels, const std::string& mm_processor_kwargs) const;
  // The largest tile that a square image of about `max_tokens` tokens produces. Unset if such an
  // image is refused.
  [[nodiscard]] std::optional<Size> largest_tile(int max_tokens) const;

 private:
  [[nodiscard]] TilePlan plan(Size image, const std::string& mm_processor_kwargs) const;

  Planner planner_;
  PatchShape shape_;
  std::optional<ProcessorSettings> settings_;
};

}  // namespace graft
