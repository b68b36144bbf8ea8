#include "vision/vision.h"

#include <algorithm>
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
  Tiling tiling = processor_(pixels, mm_processor_kwargs);
  check(tiling.info);
  return std::make_shared<const TiledImage>(std::move(tiling), identity_);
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
    vision_->run_layer(layer_, pass, hidden_->view());
    const std::span<const int> tapped = vision_->tapped_layers();
    if (const auto found = std::ranges::find(tapped, layer_++); found != tapped.end()) {
      const auto tap = static_cast<int>(found - tapped.begin());
      store_features(backend, 1 + tap, vision_->project_tap(tap, pass, hidden_->view()));
    }
    return;
  }
  store_features(backend, 0, vision_->project(pass, hidden_->view()));
  num_tokens_done_ += pass.token_rows().count();
  hidden_.reset();
  layer_ = 0;
  ++tile_;
}

void ImageEncoder::store_features(Backend& backend, int level, Tensor projected) {
  if (!features_) {
    int num_tokens = 0;
    for (const Bitmap& tile : image_->tiles()) {
      num_tokens += (tile.size / vision_->shape().token_size()).area();
    }
    features_ = backend.allocate_owned(num_tokens, vision_->num_feature_levels() * projected.cols);
  }
  backend.place_columns(
      projected, level * projected.cols,
      features_->view().slice(num_tokens_done_, num_tokens_done_ + projected.rows));
}

}  // namespace graft
