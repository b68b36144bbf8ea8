#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "graft/errors.h"
#include "layers/activation.h"
#include "vision/encoder_layer.h"

namespace graft {
namespace {

constexpr EncoderNames kQwenNames{.attention_norm = "norm1",
                                  .attention = "attn",
                                  .output = "proj",
                                  .mlp_norm = "norm2",
                                  .fused_qkv = "qkv",
                                  .mlp_in = "mlp.linear_fc1",
                                  .mlp_out = "mlp.linear_fc2"};

ImageTokens read_qwen3_5_tokens(const Config& root) {
  return {"<|image_pad|>", "<|image_pad|>", root.find<int>("image_token_id"),
          "<|vision_start|><|image_pad|><|vision_end|>"};
}

Processor make_qwen3_5_processor(const VisionParts& parts, const Config& config) {
  const PatchShape shape{read_patch_size(config, 16),
                         read_block_size(config, "spatial_merge_size", 2)};
  return {plan_qwen3_5, shape, ProcessorSettings::read(parts.folder), parts.mm_processor_kwargs};
}

// The whole image is one tile.
class Qwen35Vision final : public Vision {
 public:
  Qwen35Vision(const VisionParts& parts, const Config& config, const TowerSizes& sizes,
               const WeightScope& weights)
      : Vision(read_qwen3_5_tokens(parts.config), make_qwen3_5_processor(parts, config)),
        layout_{read_block_size(config, "temporal_patch_size", 2)},
        table_side_(read_square_side(config, "num_position_embeddings", 2304)),
        patch_embed_(weights / "patch_embed.proj", sizes.hidden_size,
                     layout_.size(shape().patch_size), true),
        pos_embed_(weights / "pos_embed", table_side_ * table_side_, sizes.hidden_size),
        rope_(config, 1e4, sizes.heads.head_dim, PatchRope::Form::kAcrossHalves,
              parts.modules.backend()),
        blocks_(
            make_layers(EncoderConfig{kQwenNames, sizes,
                                      read_activation(config, "hidden_act", "gelu_pytorch_tanh")},
                        weights / "blocks")),
        merger_norm_(weights / "merger.norm", sizes.hidden_size, 1e-6F),
        merger_({weights / "merger.linear_fc1", joined(sizes), joined(sizes), true},
                Activation::kGelu,
                {weights / "merger.linear_fc2", parts.hidden_size, joined(sizes), true}) {}

  [[nodiscard]] Tensor embed(const TilePass& pass) const override {
    const Tensor hidden = patch_embed_(pass.patch_rows(), cut_patches(pass, layout_));
    pass.backend->add_to(hidden, stretch_to_patches(pass, all_rows(pass, pos_embed_), table_side_));
    return hidden;
  }

  [[nodiscard]] int num_layers() const override { return static_cast<int>(blocks_.size()); }
  void run_layer(int index, const TilePass& pass, Tensor hidden) const override {
    blocks_[index].forward(pass, hidden, &rope_);
  }

  [[nodiscard]] Tensor project(const TilePass& pass, Tensor hidden) const override {
    return merger_(pass.token_rows(), join_blocks(pass, merger_norm_(pass.patch_rows(), hidden)));
  }

 private:
  [[nodiscard]] int joined(const TowerSizes& sizes) const {
    return sizes.hidden_size * shape().patches_per_token();
  }

  PatchLayout layout_;
  int table_side_;
  Linear patch_embed_;
  Embedding pos_embed_;
  PatchRope rope_;
  std::vector<EncoderLayer> blocks_;
  LayerNorm merger_norm_;
  Mlp merger_;
};

// The token grid of Qwen's smart_resize: each side is rounded to a multiple of `unit` pixels, or
// rescaled first if the area would be outside [min_pixels, max_pixels].
Size qwen_grid(Size image, int unit, int min_pixels, int max_pixels) {
  const auto each_side = [&](auto rule) {
    return Size{static_cast<int>(rule(image.width)), static_cast<int>(rule(image.height))};
  };
  const Size nearest = each_side([&](int side) { return std::nearbyint(ratio(side, unit)); });
  if ((nearest * unit).area() > max_pixels) {
    const double shrink = std::sqrt(ratio(image.area(), max_pixels));
    return each_side([&](int side) { return std::max(1.0, std::floor(side / shrink / unit)); });
  }
  if ((nearest * unit).area() < min_pixels) {
    const double grow = std::sqrt(ratio(min_pixels, image.area()));
    return each_side([&](int side) { return std::ceil(side * grow / unit); });
  }
  return nearest;
}

}  // namespace

TilePlan plan_qwen3_5(ProcessorSettings& settings, const PatchShape& shape, Size image) {
  TilePlan plan = start_plan(settings, clip_defaults());
  settings.require_equal({"patch_size"}, shape.patch_size);
  settings.require_equal({"merge_size"}, shape.block_size);
  const int min_pixels = settings.get_between(
      {"min_pixels", "size.shortest_edge", "size.min_pixels"}, 56 * 56, 1, kMaxEnlargedPixels);
  const int max_pixels = settings.get_between(
      {"max_pixels", "size.longest_edge", "size.max_pixels"}, 28 * 28 * 1280, 1, kMaxInt);
  const int unit = shape.token_size();
  const bool resizes = settings.get({"do_resize"}, true);
  plan.grid = resizes ? qwen_grid(image, unit, min_pixels, max_pixels) : image / unit;
  if (!resizes && plan.grid * unit != image) {
    throw RequestError(fmt::format(
        "do_resize is false, but the sides of {} by {} pixels are not multiples of {}. Remove it.",
        image.width, image.height, unit));
  }
  plan.views = {{plan.grid * unit}};
  plan.info = {repeat("<|image_pad|>", plan.grid.area()), plan.grid.area()};
  return plan;
}

std::unique_ptr<Vision> make_qwen3_5_vision(const VisionParts& parts) {
  const Config config = vision_config_of(parts.config);
  return std::make_unique<Qwen35Vision>(
      parts, config, read_tower_sizes(config, {1152, 4304, 27, 16, "depth", "num_heads"}),
      claim_tree(parts.modules, {"visual"}));
}

}  // namespace graft
