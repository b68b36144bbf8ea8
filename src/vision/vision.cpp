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
  if (layer_ == 0) {
    const Tensor embedded = vision_->embed(pass);
    hidden_ = backend.allocate_owned(embedded.rows, embedded.cols);
    backend.copy_columns(embedded, 0, hidden_->view());
  }
  if (layer_ < vision_->num_layers()) {
    vision_->run_layer(layer_++, pass, hidden_->view());
  } else {
    finish_tile(pass);
  }
}

void ImageEncoder::finish_tile(const TilePass& pass) {
  const Tensor projected = vision_->project(pass, hidden_->view());
  if (!features_) {
    int num_tokens = 0;
    for (const Bitmap& tile : image_->tiles()) {
      num_tokens += (tile.size / pass.shape.token_size()).area();
    }
    features_ = pass.backend->allocate_owned(num_tokens, projected.cols);
  }
  const int first = std::exchange(num_tokens_done_, num_tokens_done_ + projected.rows);
  pass.backend->copy_columns(projected, 0, features_->view().slice(first, num_tokens_done_));
  hidden_.reset();
  layer_ = 0;
  ++tile_;
}

}  // namespace graft
