#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "layers/activation.h"
#include "vision/encoder_layer.h"

namespace graft {
namespace {

constexpr EncoderNames kGemma3Names{.attention_norm = "layer_norm1",
                                    .attention = "self_attn",
                                    .output = "out_proj",
                                    .mlp_norm = "layer_norm2"};

constexpr const char* kSoftToken = "<image_soft_token>";
// Its stand-in, where a GGUF file's vocabulary lacks it. Images replace either one's embedding.
constexpr const char* kPadToken = "<pad>";

bool pads_images(const Config& root) { return root.find<std::string>("image_token") == kPadToken; }

ImageTokens read_gemma3_tokens(const Config& root) {
  return {"<start_of_image>", pads_images(root) ? kPadToken : kSoftToken,
          root.find<int>("image_token_index"), "<start_of_image>"};
}

TilePlan plan_padded_gemma3(ProcessorSettings& settings, const PatchShape& shape, Size image);

Processor make_gemma3_processor(const VisionParts& parts, const Config& config) {
  PatchShape shape = read_fixed_shape(config, 224, read_patch_size(config, 16), 1);
  const int patches_per_side = shape.tile_size / shape.patch_size;
  const int tokens_per_side = read_square_side(parts.config, "mm_tokens_per_image", 256);
  if (patches_per_side % tokens_per_side != 0) {
    parts.config.fail("mm_tokens_per_image",
                      "does not share out the tower's patches evenly. Correct it.");
  }
  shape.block_size = patches_per_side / tokens_per_side;
  return {pads_images(parts.config) ? plan_padded_gemma3 : plan_gemma3, shape,
          ProcessorSettings::read(parts.side_configs), parts.mm_processor_kwargs};
}

// SigLIP, and Gemma 3's projector.
class Gemma3Vision final : public Vision {
 public:
  Gemma3Vision(const VisionParts& parts, const Config& config, const EncoderConfig& encoder,
               const WeightScope& weights, const WeightScope& projector)
      : Vision(read_gemma3_tokens(parts.config), make_gemma3_processor(parts, config)),
        size_(encoder.sizes.hidden_size),
        patch_embedding_(weights / "embeddings.patch_embedding", size_,
                         PatchLayout().size(shape().patch_size), true),
        positions_(weights / "embeddings.position_embedding", shape().patches_per_tile(), size_),
        layers_(make_layers(encoder, weights / "encoder.layers")),
        post_layernorm_(weights / "post_layernorm", size_, encoder.norm_eps),
        mm_soft_emb_norm_(projector / "mm_soft_emb_norm", size_, encoder.norm_eps, true),
        projection_(parts.modules.add_transposed((projector / "mm_input_projection_weight").name,
                                                 parts.hidden_size, size_)) {}

  [[nodiscard]] Tensor embed(const TilePass& pass) const override {
    const Tensor hidden = patch_embedding_(pass.patch_rows(), cut_patches(pass));
    pass.backend->add_to(hidden, all_rows(pass, positions_));
    return hidden;
  }

  [[nodiscard]] int num_layers() const override { return static_cast<int>(layers_.size()); }
  void run_layer(int index, const TilePass& pass, Tensor hidden) const override {
    layers_[index].forward(pass, hidden);
  }

  [[nodiscard]] Tensor project(const TilePass& pass, Tensor hidden) const override {
    const Tensor pooled = pool_blocks(pass, post_layernorm_(pass.patch_rows(), hidden));
    return projection_(pass.token_rows(), mm_soft_emb_norm_(pass.token_rows(), pooled));
  }

 private:
  int size_;
  Linear patch_embedding_;
  Embedding positions_;
  std::vector<EncoderLayer> layers_;
  LayerNorm post_layernorm_;
  RmsNorm mm_soft_emb_norm_;
  Linear projection_;
};

// Gemma 3's "pan and scan": a row or a column of crops, for an oblong image.
std::vector<Box> gemma3_crops(ProcessorSettings& settings, Size image) {
  settings.ignore_stored({"do_pan_and_scan", "pan_and_scan_min_crop_size",
                          "pan_and_scan_max_num_crops", "pan_and_scan_min_ratio_to_activate"});
  const int min_side = settings.get_between({"pan_and_scan_min_crop_size"}, 256, 1, kMaxInt);
  const int max_crops = settings.get_between({"pan_and_scan_max_num_crops"}, 4, 1, kMaxTiles);
  const double min_aspect = settings.get({"pan_and_scan_min_ratio_to_activate"}, 1.2);
  const int longer = std::max(image.width, image.height);
  const int shorter = std::min(image.width, image.height);
  const double aspect = ratio(longer, shorter);
  if (!settings.get({"do_pan_and_scan"}, false) || aspect < min_aspect) return {};
  const int wanted = std::min(longer / min_side, static_cast<int>(std::lround(aspect)));
  const int step = ceil_div(longer, std::min(max_crops, std::max(2, wanted)));
  if (std::min(step, shorter) < min_side) return {};
  std::vector<Box> crops;
  for (int start = 0; start < longer; start += step) {
    const int length = std::min(step, longer - start);
    crops.push_back(image.width >= image.height ? Box{start, 0, {length, shorter}}
                                                : Box{0, start, {shorter, length}});
  }
  return crops;
}

TilePlan plan_gemma3_with(const char* token, ProcessorSettings& settings, const PatchShape& shape,
                          Size image) {
  TilePlan plan = start_plan(settings, {.filter = Filter::kBilinear});
  require_tile_size(settings, shape);
  plan.views = {{shape.tile()}};
  const std::string one = fmt::format("\n\n<start_of_image>{}<end_of_image>\n\n",
                                      repeat(token, shape.tokens_per_tile()));
  const std::vector<Box> crops = gemma3_crops(settings, image);
  for (const Box& crop : crops) plan.views.push_back({.resized = shape.tile(), .part = crop});
  const auto num_crops = static_cast<int>(crops.size());
  plan.info = {one, (1 + num_crops) * shape.tokens_per_tile()};
  if (num_crops > 0) {
    plan.info.text = fmt::format(
        "Here is the original image {} and here are some crops to help you see better{}", one,
        repeat(" " + one, num_crops));
  }
  return plan;
}

TilePlan plan_padded_gemma3(ProcessorSettings& settings, const PatchShape& shape, Size image) {
  return plan_gemma3_with(kPadToken, settings, shape, image);
}

}  // namespace

TilePlan plan_gemma3(ProcessorSettings& settings, const PatchShape& shape, Size image) {
  return plan_gemma3_with(kSoftToken, settings, shape, image);
}

std::unique_ptr<Vision> make_gemma3_vision(const VisionParts& parts) {
  const Config config = vision_config_of(parts.config);
  const EncoderConfig encoder{kGemma3Names, read_tower_sizes(config, {768, 3072, 12, 12}),
                              read_activation(config, "hidden_act", "gelu_pytorch_tanh"),
                              static_cast<float>(config.get("layer_norm_eps", 1e-6))};
  const WeightScope weights =
      claim_tree(parts.modules, {"vision_tower.vision_model", "vision_tower"});
  parts.modules.skip_tree((weights / "head").name, "Gemma 3 does not use SigLIP's pooling head");
  return std::make_unique<Gemma3Vision>(parts, config, encoder, weights,
                                        claim_tree(parts.modules, {"multi_modal_projector"}));
}

}  // namespace graft
