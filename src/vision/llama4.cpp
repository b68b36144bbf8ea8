#include <algorithm>
#include <string>

#include "vision/encoder_layer.h"

namespace graft {
namespace {

constexpr EncoderNames kLlama4Names{.attention_norm = "input_layernorm",
                                    .attention = "self_attn",
                                    .output = "o_proj",
                                    .mlp_norm = "post_attention_layernorm"};
// transformers uses this epsilon and exact GELU, whatever norm_eps and hidden_act say.
constexpr float kNormEps = 1e-5F;

ImageTokens read_llama4_tokens(const Config& root) {
  return {"<|image|>", "<|patch|>", root.find<int>("image_token_index"), "<|image|>"};
}

Processor make_llama4_processor(const VisionParts& parts, const Config& config) {
  const PatchShape shape = read_fixed_shape(config, 448, read_patch_size(config, 14),
                                            read_block_ratio(config, "pixel_shuffle_ratio"));
  return {plan_llama4, shape, ProcessorSettings::read(parts.side_configs),
          parts.mm_processor_kwargs};
}

UngatedMlp make_adapter(const Config& config, const WeightScope& scope, int inputs) {
  const int size = read_square_size(config, "projector_output_dim", 4096);
  return {
      {scope / "fc1", size, inputs, false}, Activation::kGelu, {scope / "fc2", size, size, false}};
}

// The class token comes after the patches.
class Llama4Vision final : public Vision {
 public:
  Llama4Vision(const VisionParts& parts, const Config& config, const TowerSizes& sizes,
               const WeightScope& weights)
      : Vision(read_llama4_tokens(parts.config), make_llama4_processor(parts, config)),
        patch_embedding_(weights / "patch_embedding.linear", sizes.hidden_size,
                         PatchLayout().size(shape().patch_size), false),
        class_embedding_(weights / "class_embedding", {sizes.hidden_size}),
        positions_(bare_table(weights / "positional_embedding_vlm",
                              {shape().patches_per_tile() + 1, sizes.hidden_size})),
        layernorm_pre_(weights / "layernorm_pre", sizes.hidden_size, kNormEps),
        rope_(config, 1e4, sizes.heads.head_dim, PatchRope::Form::kNeighbours,
              parts.modules.backend()),
        layers_(make_layers(EncoderConfig{kLlama4Names, sizes, Activation::kGelu, kNormEps},
                            weights / "model.layers")),
        layernorm_post_(weights / "layernorm_post", sizes.hidden_size, kNormEps),
        adapter_(make_adapter(config, weights / "vision_adapter.mlp",
                              sizes.hidden_size * shape().patches_per_token())),
        projector_(claim_tree(parts.modules, {"multi_modal_projector"}) / "linear_1",
                   parts.hidden_size, read_square_size(config, "projector_output_dim", 4096),
                   false) {}

  [[nodiscard]] Tensor embed(const TilePass& pass) const override {
    const Tensor hidden = all_rows(pass, positions_);
    const int last = hidden.rows - 1;
    pass.backend->add_to(hidden.slice(0, last),
                         patch_embedding_(pass.patch_rows(), cut_patches(pass)));
    class_embedding_.shift(pass.rows(1), hidden.slice(last, hidden.rows));
    return layernorm_pre_(pass.rows(hidden.rows), hidden);
  }

  [[nodiscard]] int num_layers() const override { return static_cast<int>(layers_.size()); }
  void run_layer(int index, const TilePass& pass, Tensor hidden) const override {
    layers_[index].forward(pass, hidden, &rope_);
  }

  [[nodiscard]] Tensor project(const TilePass& pass, Tensor hidden) const override {
    const Tensor patches = layernorm_post_(pass.patch_rows(), hidden.slice(0, hidden.rows - 1));
    const Tensor adapted = adapter_(pass.token_rows(), join_blocks(pass, patches));
    pass.backend->activate(adapted, Activation::kGelu, {});
    return projector_(pass.token_rows(), adapted);
  }

 private:
  Linear patch_embedding_;
  Parameter class_embedding_;
  Embedding positions_;
  LayerNorm layernorm_pre_;
  PatchRope rope_;
  std::vector<EncoderLayer> layers_;
  LayerNorm layernorm_post_;
  UngatedMlp adapter_;
  Linear projector_;
};

// The grid that enlarges the image least or, if none holds it, shrinks it least.
Size llama4_grid(Size image, int tile_size, int max_tiles, bool prefers_largest) {
  const auto quotient = [](int a, int b) { return static_cast<float>(a) / static_cast<float>(b); };
  Size best;
  float best_scale = 0;
  for (const Size grid : grids_between(1, max_tiles)) {
    const float scale = std::min(quotient(grid.width * tile_size, image.width),
                                 quotient(grid.height * tile_size, image.height));
    const bool wants_larger = prefers_largest || best_scale < 1;
    if (wants_larger ? scale > best_scale : scale >= 1 && scale < best_scale) {
      best = grid;
      best_scale = scale;
    }
  }
  return best;
}

Size fit_within(Size image, Size box) {
  const double across = ratio(box.width, image.width);
  const double down = ratio(box.height, image.height);
  if (across < down) {
    return {box.width, std::clamp(static_cast<int>(image.height * across), 1, box.height)};
  }
  return {std::clamp(static_cast<int>(image.width * down), 1, box.width), box.height};
}

}  // namespace

TilePlan plan_llama4(ProcessorSettings& settings, const PatchShape& shape, Size image) {
  TilePlan plan = start_plan(settings, {.filter = Filter::kBilinear, .rounds_to_bfloat16 = true});
  require_tile_size(settings, shape);
  const int max_tiles = settings.get_between({"max_patches"}, 16, 1, kMaxTiles);
  const bool fills_grid = settings.get({"resize_to_max_canvas"}, false);
  const Size grid = llama4_grid(image, shape.tile_size, max_tiles, fills_grid);
  Size box = grid * shape.tile_size;
  if (!fills_grid) {
    box = {std::clamp(image.width, shape.tile_size, box.width),
           std::clamp(image.height, shape.tile_size, box.height)};
  }
  plan.views = {{fit_within(image, box), shape.tile(), grid}};
  const std::string run = repeat("<|patch|>", shape.tokens_per_tile());
  plan.info = {"<|image_start|>", shape.tokens_per_tile()};
  if (grid.area() > 1) {
    plan.views.push_back({shape.tile()});
    const std::string row = repeat(run + "<|tile_x_separator|>", grid.width - 1) + run;
    plan.info.text += repeat(row + "<|tile_y_separator|>", grid.height);
    plan.info.num_tokens *= grid.area() + 1;
  }
  plan.info.text += "<|image|>" + run + "<|image_end|>";
  return plan;
}

std::unique_ptr<Vision> make_llama4_vision(const VisionParts& parts) {
  const Config config = vision_config_of(parts.config);
  return std::make_unique<Llama4Vision>(parts, config,
                                        read_tower_sizes(config, {768, 5632, 34, 16}),
                                        claim_tree(parts.modules, {"vision_model"}));
}

}  // namespace graft
