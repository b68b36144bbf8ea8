#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/digest.h"
#include "checkpoint/config.h"
#include "checkpoint/side_configs.h"
#include "graft/image.h"
#include "layers/step.h"
#include "modules/module_table.h"
#include "vision/processor.h"

namespace graft {

// The engine's implementation of Image: the preprocessed tiles.
class TiledImage final : public Image {
 public:
  // `origin` is the random identity of the Vision that prepared the image.
  TiledImage(Tiling tiling, const Digest& origin);

  [[nodiscard]] const ImageInfo& info() const override { return tiling_.info; }
  [[nodiscard]] const std::vector<Bitmap>& tiles() const { return tiling_.tiles; }
  [[nodiscard]] const PixelValues& values() const { return tiling_.values; }
  // The grid of feature tokens, in families whose RoPE positions depend on it.
  [[nodiscard]] Size grid() const { return tiling_.grid; }
  [[nodiscard]] const Digest& origin() const { return origin_; }
  // Equal for images that give the tower the same input. Features also depend on the adapter.
  [[nodiscard]] const Digest& digest() const { return digest_; }

 private:
  Tiling tiling_;
  Digest origin_;
  Digest digest_;
};

// The context of one tile's forward pass through a tower, with one adapter or none.
struct TilePass {
  Backend* backend = nullptr;
  const LoraAdapter* adapter = nullptr;
  const Bitmap* tile = nullptr;
  const PixelValues* values = nullptr;
  PatchShape shape;

  [[nodiscard]] Size patch_grid() const { return tile->size / shape.patch_size; }
  [[nodiscard]] Rows rows(int count) const { return {backend, {{0, count, adapter}}}; }
  [[nodiscard]] Rows patch_rows() const { return rows(patch_grid().area()); }
  [[nodiscard]] Rows token_rows() const { return rows((tile->size / shape.token_size()).area()); }
};

// A model family's image processor, tower and projector. It holds no mutable state.
class Vision {
 public:
  Vision(ImageTokens tokens, Processor processor)
      : tokens_(std::move(tokens)), processor_(std::move(processor)) {}
  Vision(const Vision&) = delete;
  Vision& operator=(const Vision&) = delete;
  virtual ~Vision() = default;

  [[nodiscard]] const ImageTokens& tokens() const { return tokens_; }
  [[nodiscard]] const PatchShape& shape() const { return processor_.shape(); }
  [[nodiscard]] std::optional<Size> largest_tile(int max_tokens) const {
    return processor_.largest_tile(max_tokens);
  }

  // May be called from any thread at any time. The JSON text, if any, overrides the processor's
  // settings for this image. Throws RequestError.
  [[nodiscard]] std::shared_ptr<const TiledImage> prepare(
      const Pixels& pixels, const std::string& mm_processor_kwargs = {}) const;
  // Throws RequestError if the image is null or another Vision prepared it.
  [[nodiscard]] std::shared_ptr<const TiledImage> own(
      const std::shared_ptr<const Image>& image) const;

  // A tile goes through embed(), then each run_layer(), which updates `hidden` in place, and then
  // project(), which maps it to the decoder's hidden size.
  [[nodiscard]] virtual Tensor embed(const TilePass& pass) const = 0;
  [[nodiscard]] virtual int num_layers() const = 0;
  virtual void run_layer(int index, const TilePass& pass, Tensor hidden) const = 0;
  [[nodiscard]] virtual Tensor project(const TilePass& pass, Tensor hidden) const = 0;

  // DeepStack: the tower's layers, in ascending order, whose outputs also give features. The
  // decoder adds those of the n-th tap to the image's rows after its own n-th layer.
  [[nodiscard]] virtual std::span<const int> tapped_layers() const { return {}; }
  // As project(), for the output of tapped_layers()[tap].
  [[nodiscard]] virtual Tensor project_tap(int /*tap*/, const TilePass& /*pass*/,
                                           Tensor /*hidden*/) const {
    return {};
  }
  // A token's features are this many vectors side by side: project()'s, then each tap's.
  [[nodiscard]] int num_feature_levels() const {
    return 1 + static_cast<int>(tapped_layers().size());
  }

 protected:
  // Throws RequestError if the model cannot take an image that its processor has made.
  virtual void check(const ImageInfo& /*image*/) const {}

 private:
  ImageTokens tokens_;
  Processor processor_;
  Digest identity_ = Digest::random();
};

// Computes an image's features in stages of at most one layer of one tile, since a tower takes
// seconds to minutes on a CPU. It keeps nothing in the backend's arena, so that other work may run
// between two stages. The vision and the adapter, which may be null, must outlive it.
class ImageEncoder {
 public:
  ImageEncoder(const Vision& vision, std::shared_ptr<const TiledImage> image,
               const LoraAdapter* adapter)
      : vision_(&vision), image_(std::move(image)), adapter_(adapter) {}

  [[nodiscard]] bool is_done() const { return tile_ == image_->tiles().size(); }
  [[nodiscard]] bool is_between_tiles() const { return layer_ == 0; }
  // Queues ops, so call it only on the thread that runs steps. The caller submits them.
  void run_stage(Backend& backend);

  // Once done: [info().num_tokens, num_feature_levels() * the decoder's hidden size].
  std::unique_ptr<OwnedTensor> take_features() { return std::move(features_); }

 private:
  void store_features(Backend& backend, int level, Tensor projected);

  const Vision* vision_;
  std::shared_ptr<const TiledImage> image_;
  const LoraAdapter* adapter_;
  std::size_t tile_ = 0;
  int layer_ = 0;
  std::unique_ptr<OwnedTensor> hidden_;  // of the tile in progress
  std::unique_ptr<OwnedTensor> features_;
  int num_tokens_done_ = 0;
};

// The inputs from which a family builds its Vision. The family registers its modules in `modules`.
struct VisionParts {
  const Config& config;  // the whole of config.json
  ModuleTable& modules;
  const SideConfigs& side_configs;
  std::string mm_processor_kwargs;  // JSON text, or empty
  int hidden_size = 0;              // the decoder's, as is norm_eps
  float norm_eps = 0.0F;
};

// Each finds its tensors under any prefix that transformers loads. They throw CheckpointError, or
// OptionError for mm_processor_kwargs.
std::unique_ptr<Vision> make_qwen2_vl_vision(const VisionParts& parts);
std::unique_ptr<Vision> make_qwen2_5_vl_vision(const VisionParts& parts);
std::unique_ptr<Vision> make_qwen3_vl_vision(const VisionParts& parts);
std::unique_ptr<Vision> make_qwen3_5_vision(const VisionParts& parts);
std::unique_ptr<Vision> make_llama4_vision(const VisionParts& parts);
std::unique_ptr<Vision> make_internvl_chat_vision(const VisionParts& parts);
std::unique_ptr<Vision> make_internvl_vision(const VisionParts& parts);
std::unique_ptr<Vision> make_gemma3_vision(const VisionParts& parts);
std::unique_ptr<Vision> make_gemma4_vision(const VisionParts& parts);
std::unique_ptr<Vision> make_gemma4_unified_vision(const VisionParts& parts);
std::unique_ptr<Vision> make_mistral3_vision(const VisionParts& parts);

}  // namespace graft
