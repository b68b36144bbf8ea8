#include <fmt/format.h>

#include <cmath>
#include <limits>

#include "layers/activation.h"
#include "vision/encoder_layer.h"

namespace graft {
namespace {

// InternVL's tower, which the internvl_chat and internvl layouts name and configure differently.
struct InternVlConfig {
  EncoderConfig encoder;
  WeightScope layers;
  WeightScope patch_embedding;
  WeightScope class_embedding;
  WeightScope position_embedding;
  std::optional<WeightScope> final_norm;
  bool lists_blocks_by_column = false;
  WeightScope projector_norm;
  WeightScope projector_in;
  Activation projector_activation = Activation::kGelu;
  WeightScope projector_out;
};

// The class token comes before the patches.
class InternVlVision final : public Vision {
 public:
  InternVlVision(const VisionParts& parts, ImageTokens tokens, Processor processor,
                 const InternVlConfig& config)
      : Vision(std::move(tokens), std::move(processor)),
        size_(config.encoder.sizes.hidden_size),
        patch_embedding_(config.patch_embedding, size_, PatchLayout().size(shape().patch_size),
                         true),
        class_embedding_(config.class_embedding, {1, 1, size_}),
        positions_(
            bare_table(config.position_embedding, {1, shape().patches_per_tile() + 1, size_})),
        layers_(make_layers(config.encoder, config.layers)),
        lists_blocks_by_column_(config.lists_blocks_by_column),
        projector_norm_(config.projector_norm, size_ * shape().patches_per_token(), 1e-5F),
        projector_(
            {config.projector_in, parts.hidden_size, size_ * shape().patches_per_token(), true},
            config.projector_activation,
            {config.projector_out, parts.hidden_size, parts.hidden_size, true}) {
    if (config.final_norm) final_norm_.emplace(*config.final_norm, size_, config.encoder.norm_eps);
  }

  [[nodiscard]] Tensor embed(const TilePass& pass) const override {
    const Tensor hidden = all_rows(pass, positions_);
    class_embedding_.shift(pass.rows(1), hidden.slice(0, 1));
    pass.backend->add_to(hidden.slice(1, hidden.rows),
                         patch_embedding_(pass.patch_rows(), cut_patches(pass)));
    return hidden;
  }

  [[nodiscard]] int num_layers() const override { return static_cast<int>(layers_.size()); }
  void run_layer(int index, const TilePass& pass, Tensor hidden) const override {
    layers_[index].forward(pass, hidden);
  }

  [[nodiscard]] Tensor project(const TilePass& pass, Tensor hidden) const override {
    Tensor patches = hidden.slice(1, hidden.rows);
    if (final_norm_) patches = (*final_norm_)(pass.patch_rows(), patches);
    const Tensor blocks = join_blocks(pass, patches, lists_blocks_by_column_);
    return projector_(pass.token_rows(), projector_norm_(pass.token_rows(), blocks));
  }

 private:
  int size_;
  Linear patch_embedding_;
  Parameter class_embedding_;
  Embedding positions_;
  std::vector<EncoderLayer> layers_;
  std::optional<LayerNorm> final_norm_;
  bool lists_blocks_by_column_;
  LayerNorm projector_norm_;
  UngatedMlp projector_;
};

// Returns whether the key's value is `other`. It must be that or `usual`, which is the default.
bool is_other(const Config& config, const char* key, const std::string& usual,
              const std::string& other) {
  const std::string value = config.get(key, usual);
  if (value != usual && value != other) {
    config.fail(key, fmt::format("must be {} or {}. Correct it.", usual, other));
  }
  return value == other;
}

PatchShape read_shape(const Config& root, const Config& config, int default_tile_size) {
  return read_fixed_shape(config, default_tile_size, read_patch_size(config, 14),
                          read_block_ratio(root, "downsample_ratio"));
}

// The tile grid with the closest aspect ratio. Ties go to the largest grid that the image's area
// more than half fills.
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

}  // namespace

// This layout's settings are in config.json. Its preprocessor_config.json describes a crop that is
// never applied.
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

std::unique_ptr<Vision> make_internvl_chat_vision(const VisionParts& parts) {
  const Config config = vision_config_of(parts.config);
  const WeightScope weights = claim_tree(parts.modules, {"vision_model"});
  const WeightScope mlp1 = claim_tree(parts.modules, {"mlp1"});
  InternVlConfig tower{
      .encoder = {.names = {.attention_norm = "norm1",
                            .attention = "attn",
                            .output = "proj",
                            .mlp_norm = "norm2",
                            .fused_qkv = "qkv",
                            .attention_scale = "ls1",
                            .mlp_scale = "ls2"},
                  .sizes = read_tower_sizes(config, {3200, 12800, 48, 25}),
                  .activation = read_activation(config, "hidden_act", "gelu"),
                  .norm_eps = static_cast<float>(config.get("layer_norm_eps", 1e-6)),
                  .has_rms_norms = !is_other(config, "norm_type", "rms_norm", "layer_norm"),
                  .has_qkv_bias = config.get("qkv_bias", false)},
      .layers = weights / "encoder.layers",
      .patch_embedding = weights / "embeddings.patch_embedding",
      .class_embedding = weights / "embeddings.class_embedding",
      .position_embedding = weights / "embeddings.position_embedding",
      .lists_blocks_by_column = !is_other(parts.config, "ps_version", "v1", "v2"),
      .projector_norm = mlp1 / 0,
      .projector_in = mlp1 / 1,
      .projector_out = mlp1 / 3};
  if (config.get("qk_normalization", true)) tower.encoder.qk_norm_eps = tower.encoder.norm_eps;
  keep_selected_layers(parts.config, "select_layer", tower.layers, tower.encoder.sizes);
  return std::make_unique<InternVlVision>(
      parts, ImageTokens{"<image>", "<IMG_CONTEXT>", std::nullopt, "<image>"},
      Processor(plan_internvl_chat, read_shape(parts.config, config, 224),
                ProcessorSettings(parts.config), parts.mm_processor_kwargs),
      tower);
}

std::unique_ptr<Vision> make_internvl_vision(const VisionParts& parts) {
  const Config config = vision_config_of(parts.config);
  const WeightScope weights = claim_tree(parts.modules, {"vision_tower"});
  const WeightScope projector = claim_tree(parts.modules, {"multi_modal_projector"});
  if (is_other(parts.config, "vision_feature_select_strategy", "default", "full")) {
    parts.config.fail("vision_feature_select_strategy",
                      "keeps the class token, which fits no grid of patches. Set it to default.");
  }
  InternVlConfig tower{
      .encoder = {.names = {.attention_norm = "layernorm_before",
                            .attention = "attention",
                            .output = "projection_layer",
                            .mlp_norm = "layernorm_after",
                            .attention_scale = "lambda_1",
                            .mlp_scale = "lambda_2"},
                  .sizes = read_tower_sizes(config, {1024, 4096, 24, 16}),
                  .activation = read_activation(config, "hidden_act", "gelu"),
                  .norm_eps = static_cast<float>(config.get("layer_norm_eps", 1e-6)),
                  .has_rms_norms = is_other(config, "norm_type", "layer_norm", "rms_norm"),
                  .has_qkv_bias = config.get("attention_bias", false)},
      .layers = weights / "encoder.layer",
      .patch_embedding = weights / "embeddings.patch_embeddings.projection",
      .class_embedding = weights / "embeddings.cls_token",
      .position_embedding = weights / "embeddings.position_embeddings",
      .projector_norm = projector / "layer_norm",
      .projector_in = projector / "linear_1",
      .projector_activation = read_activation(parts.config, "projector_hidden_act", "gelu"),
      .projector_out = projector / "linear_2"};
  if (config.get("use_qk_norm", false)) tower.encoder.qk_norm_eps = 1e-6F;
  const int num_stored = tower.encoder.sizes.num_layers;
  keep_selected_layers(parts.config, "vision_feature_layer", tower.layers, tower.encoder.sizes);
  if (tower.encoder.sizes.num_layers < num_stored) {
    parts.modules.skip_tree((weights / "layernorm").name,
                            "vision_feature_layer picks an earlier layer");
  } else if (!config.get("use_mean_pooling", true)) {
    tower.final_norm = weights / "layernorm";
  }
  parts.modules.skip_tree((weights / "embeddings.mask_token").name, "only training masks patches");
  return std::make_unique<InternVlVision>(
      parts,
      ImageTokens{"<IMG_CONTEXT>", "<IMG_CONTEXT>", parts.config.find<int>("image_token_id"),
                  "<IMG_CONTEXT>"},
      Processor(plan_internvl, read_shape(parts.config, config, 448),
                ProcessorSettings::read(parts.side_configs), parts.mm_processor_kwargs),
      tower);
}

}  // namespace graft
