#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "layers/activation.h"
#include "vision/encoder_layer.h"

namespace graft {
namespace {

constexpr EncoderNames kPixtralNames{.attention_norm = "attention_norm",
                                     .attention = "attention",
                                     .output = "o_proj",
                                     .mlp_norm = "ffn_norm",
                                     .gated_mlp = "feed_forward"};

// transformers lets a checkpoint rename the tokens of an image, as some that are not Mistral's do.
void require_mistral_tokens(const SideConfigs& side_configs) {
  const std::optional<Config> config = side_configs.find("processor_config.json");
  if (!config) return;
  for (const auto& [key, token] :
       {std::pair("image_token", "[IMG]"), std::pair("image_break_token", "[IMG_BREAK]"),
        std::pair("image_end_token", "[IMG_END]")}) {
    if (config->find<std::string>(key).value_or(token) == token) continue;
    config->fail(key, fmt::format("is not {}, the only one that graft writes. Serve only text with "
                                  "--language-model-only.",
                                  token));
  }
}

Processor make_mistral3_processor(const VisionParts& parts, const Config& config) {
  require_mistral_tokens(parts.side_configs);
  const PatchShape shape{read_patch_size(config, 16),
                         read_block_size(parts.config, "spatial_merge_size", 2)};
  return {plan_mistral3, shape, ProcessorSettings::read(parts.side_configs),
          parts.mm_processor_kwargs};
}

// The merger takes a block as torch's unfold lists it, channel by channel. For each column of
// join_blocks(), this gives its place in that order.
std::vector<int> unfolded_columns(int num_channels, int num_patches) {
  std::vector<int> columns;
  for (int patch = 0; patch < num_patches; ++patch) {
    for (int channel = 0; channel < num_channels; ++channel) {
      columns.push_back(channel * num_patches + patch);
    }
  }
  return columns;
}

UngatedMlp make_mistral3_projector(const VisionParts& parts, const WeightScope& scope, int inputs) {
  const bool has_bias = parts.config.get("multimodal_projector_bias", false);
  return {{scope / "linear_1", parts.hidden_size, inputs, has_bias},
          read_activation(parts.config, "projector_hidden_act", "gelu"),
          {scope / "linear_2", parts.hidden_size, parts.hidden_size, has_bias}};
}

// Pixtral's tower, and Mistral 3's projector. The whole image is one tile.
class Mistral3Vision final : public Vision {
 public:
  Mistral3Vision(const VisionParts& parts, const Config& config, const EncoderConfig& encoder,
                 const WeightScope& weights, const WeightScope& projector)
      : Vision({"[IMG]", "[IMG]", parts.config.find<int>("image_token_index"), "[IMG]"},
               make_mistral3_processor(parts, config)),
        size_(encoder.sizes.hidden_size),
        patch_conv_(weights / "patch_conv", size_, PatchLayout().size(shape().patch_size), false),
        ln_pre_(weights / "ln_pre", size_, encoder.norm_eps),
        rope_(config, 1e4, encoder.sizes.heads.head_dim, PatchRope::Form::kStaggered,
              parts.modules.backend()),
        layers_(make_layers(encoder, weights / "transformer.layers")),
        norm_(projector / "norm", size_, parts.norm_eps),
        unfolded_columns_(unfolded_columns(size_, shape().patches_per_token())),
        merging_layer_(projector / "patch_merger.merging_layer", size_,
                       size_ * shape().patches_per_token(), false),
        projector_(make_mistral3_projector(parts, projector, size_)) {}

  [[nodiscard]] Tensor embed(const TilePass& pass) const override {
    return ln_pre_(pass.patch_rows(), patch_conv_(pass.patch_rows(), cut_patches(pass)));
  }

  [[nodiscard]] int num_layers() const override { return static_cast<int>(layers_.size()); }
  void run_layer(int index, const TilePass& pass, Tensor hidden) const override {
    layers_[index].forward(pass, hidden, &rope_);
  }

  [[nodiscard]] Tensor project(const TilePass& pass, Tensor hidden) const override {
    const Rows rows = pass.token_rows();
    const Tensor joined = join_blocks(pass, norm_(pass.patch_rows(), hidden));
    const Tensor unfolded = rows.allocate(joined.cols);
    pass.backend->scatter_columns(joined, unfolded_columns_, unfolded);
    return projector_(rows, merging_layer_(rows, unfolded));
  }

 private:
  int size_;
  Linear patch_conv_;
  RmsNorm ln_pre_;
  PatchRope rope_;
  std::vector<EncoderLayer> layers_;
  RmsNorm norm_;
  std::vector<int> unfolded_columns_;
  Linear merging_layer_;
  UngatedMlp projector_;
};

}  // namespace

// An image shrinks to fit `size`, and each side then grows to a whole number of tokens.
TilePlan plan_mistral3(ProcessorSettings& settings, const PatchShape& shape, Size image) {
  TilePlan plan = start_plan(settings, clip_defaults());
  require_resizing(settings);
  if (settings.get({"do_center_crop"}, false)) {
    settings.fail({"do_center_crop"},
                  "is true, but graft crops no image of this model. Remove it.");
  }
  const int max_width = settings.get_between({"size.longest_edge", "size.width"}, 1024, 1, kMaxInt);
  const int max_height =
      settings.get_between({"size.longest_edge", "size.height"}, 1024, 1, kMaxInt);
  const double shrink =
      std::max({1.0, ratio(image.width, max_width), ratio(image.height, max_height)});
  const auto num_tokens = [&](int side) {
    return std::max(1, ceil_div(static_cast<int>(side / shrink), shape.token_size()));
  };
  const Size grid{num_tokens(image.width), num_tokens(image.height)};
  plan.views = {{grid * shape.token_size()}};
  const std::string row = repeat("[IMG]", grid.width);
  plan.info = {repeat(row + "[IMG_BREAK]", grid.height - 1) + row + "[IMG_END]", grid.area()};
  return plan;
}

std::unique_ptr<Vision> make_mistral3_vision(const VisionParts& parts) {
  const Config config = vision_config_of(parts.config);
  const WeightScope weights = claim_tree(parts.modules, {"vision_tower"});
  EncoderConfig encoder{.names = kPixtralNames,
                        .sizes = read_tower_sizes(config, {1024, 4096, 24, 16}),
                        .activation = read_activation(config, "hidden_act", "gelu"),
                        .norm_eps = 1e-5F,
                        .has_rms_norms = true,
                        .has_qkv_bias = false,
                        .has_other_biases = false};
  keep_selected_layers(parts.config, "vision_feature_layer", weights / "transformer.layers",
                       encoder.sizes);
  return std::make_unique<Mistral3Vision>(parts, config, encoder, weights,
                                          claim_tree(parts.modules, {"multi_modal_projector"}));
}

}  // namespace graft
