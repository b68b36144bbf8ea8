#include "vision/vision.h"

#include <cassert>
#include <utility>

#include "base/messages.h"
#include "graft/errors.h"

namespace graft {

TiledImage::TiledImage(Tiling tiling, const Digest& origin)
    : tiling_(std::move(tiling)), origin_(origin), digest_(origin.with_value(tiling_.values)) {
  for (const Bitmap& tile : tiling_.tiles) {
    digest_ = digest_.with_value(tile.size).with_bytes(std::as_bytes(std::span(tile.rgb)));
  }
}

std::shared_ptr<const TiledImage> Vision::prepare(const Pixels& pixels,
                                                  const std::string& mm_processor_kwargs) const {
  return std::make_shared<const TiledImage>(processor_(pixels, mm_processor_kwargs), identity_);
}

std::shared_ptr<const TiledImage> Vision::own(const std::shared_ptr<const Image>& image) const {
  auto tiled = std::dynamic_pointer_cast<const TiledImage>(image);
  if (!tiled || tiled->origin() != identity_) throw RequestError(kForeignImage);
  return tiled;
}

void ImageEncoder::run_stage(Backend& backend) {
  assert(!is_done());
  const Arena::Scope scope(backend.arena());
  const TilePass pass{&backend, adapter_, &image_->tiles()[tile_], &image_->values(),
                      vision_->shape()};
  Tensor hidden;
  if (layer_ == 0) {
    hidden = vision_->embed(pass);
    num_rows_ = hidden.rows;
  } else {
    hidden = backend.allocate(num_rows_, static_cast<int>(hidden_.size() / num_rows_));
    backend.write(hidden_, hidden);
  }
  if (layer_ < vision_->num_layers()) {
    vision_->run_layer(layer_++, pass, hidden);
    hidden_ = backend.read(hidden);
    return;
  }
  const std::vector<float> features = backend.read(vision_->project(pass, hidden));
  features_.insert(features_.end(), features.begin(), features.end());
  hidden_ = std::vector<float>();
  layer_ = 0;
  ++tile_;
}

}  // namespace graft
