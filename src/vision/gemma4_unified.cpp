#include <fmt/format.h>

#include "graft/errors.h"
#include "vision/encoder_layer.h"

namespace graft {
namespace {

constexpr float kEmbedderNormEps = 1e-5F;  // torch's default, which no key changes

Processor make_gemma4_unified_processor(const VisionParts& parts, const Config& config) {
  const int side = read_patch_size(config, 16) * read_block_size(config, "pooling_kernel_size", 3);
  const PatchShape shape{side, 1, side * read_square_size(config, "mm_posemb_size", 1120)};
  return {plan_gemma4_unified, shape, ProcessorSettings::read(parts.side_configs),
          parts.mm_processor_kwargs};
}

// Gemma 4 12B has no encoder: each patch is embedded as one token. The whole image is one tile.
class Gemma4UnifiedVision final : public Vision {
 public:
  Gemma4UnifiedVision(const VisionParts& parts, const Config& config, const WeightScope& embedder,
                      const WeightScope& projector)
      : Vision({"<|image|>", "<|image|>", parts.config.find<int>("image_token_id"), "<|image|>"},
               make_gemma4_unified_processor(parts, config)),
        sliding_window_(
            parts.config.child("text_config").value_or(parts.config).get("sliding_window", 1024)),
        num_inputs_(PatchLayout().size(shape().patch_size)),
        size_(read_square_size(config, "mm_embed_dim", 3840)),
        patch_ln1_(embedder / "patch_ln1", num_inputs_, kEmbedderNormEps),
        patch_dense_(embedder / "patch_dense", size_, num_inputs_, true),
        patch_ln2_(embedder / "patch_ln2", size_, kEmbedderNormEps),
        positions_(bare_table(embedder / "pos_embedding",
                              {shape().tile_size / shape().patch_size, 2, size_})),
        pos_norm_(embedder / "pos_norm", size_, kEmbedderNormEps),
        projection_norm_(parts.modules.backend(), size_,
                         static_cast<float>(config.get("rms_norm_eps", 1e-6))),
        projection_(projector / "embedding_projection", parts.hidden_size, size_, false) {}

  [[nodiscard]] Tensor embed(const TilePass& pass) const override {
    const Rows rows = pass.patch_rows();
    const Tensor patches = patch_ln1_(rows, cut_patches(pass, {.has_channels_last = true}));
    const Tensor hidden = patch_ln2_(rows, patch_dense_(rows, patches));
    std::vector<TokenId> of_columns;
    std::vector<TokenId> of_rows;
    for (int patch = 0; patch < hidden.rows; ++patch) {
      of_columns.push_back(2 * (patch % pass.patch_grid().width));
      of_rows.push_back(2 * (patch / pass.patch_grid().width) + 1);
    }
    pass.backend->add_to(hidden, positions_(rows, of_columns));
    pass.backend->add_to(hidden, positions_(rows, of_rows));
    return hidden;
  }

  [[nodiscard]] int num_layers() const override { return 0; }
  void run_layer(int /*index*/, const TilePass& /*pass*/, Tensor /*hidden*/) const override {}

  [[nodiscard]] Tensor project(const TilePass& pass, Tensor hidden) const override {
    const Rows rows = pass.token_rows();
    return projection_(rows, projection_norm_(rows, pos_norm_(rows, hidden)));
  }

 protected:
  // In transformers, this family's image tokens see all of their image, even past the window.
  void check(const ImageInfo& image) const override {
    if (image.num_tokens <= sliding_window_) return;
    throw RequestError(
        fmt::format("the image takes {} tokens, but graft runs none longer than this model's "
                    "sliding_window of {}. Lower max_soft_tokens.",
                    image.num_tokens, sliding_window_));
  }

 private:
  int sliding_window_;
  int num_inputs_;
  int size_;
  LayerNorm patch_ln1_;
  Linear patch_dense_;
  LayerNorm patch_ln2_;
  Embedding positions_;  // for each index, its embedding as a column and then as a row
  LayerNorm pos_norm_;
  PlainRmsNorm projection_norm_;
  Linear projection_;
};

}  // namespace

// The published names are vision_embedder and embed_vision. In memory, and so in some checkpoints,
// transformers calls them embed_vision and embed_vision.multimodal_embedder.
std::unique_ptr<Vision> make_gemma4_unified_vision(const VisionParts& parts) {
  return std::make_unique<Gemma4UnifiedVision>(
      parts, vision_config_of(parts.config),
      claim_tree(parts.modules, {"vision_embedder", "embed_vision"}),
      claim_tree(parts.modules, {"embed_vision.multimodal_embedder", "embed_vision"}));
}

}  // namespace graft
