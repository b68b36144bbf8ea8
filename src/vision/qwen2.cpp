#include <fmt/format.h>

#include <algorithm>

#include "layers/activation.h"
#include "vision/encoder_layer.h"
#include "vision/qwen_processor.h"

namespace graft {
namespace {

constexpr EncoderNames kQwen2Names{.attention_norm = "norm1",
                                   .attention = "attn",
                                   .output = "proj",
                                   .mlp_norm = "norm2",
                                   .fused_qkv = "qkv"};

// The tower of Qwen2-VL and of Qwen2.5-VL.
class Qwen2Vision final : public Vision {
 public:
  Qwen2Vision(const VisionParts& parts, const Config& config, const EncoderConfig& encoder,
              const WeightScope& weights)
      : Vision(read_qwen_tokens(parts.config), make_qwen_processor(parts, config, 14)),
        layout_{read_block_size(config, "temporal_patch_size", 2)},
        block_width_(encoder.sizes.hidden_size * shape().patches_per_token()),
        patch_embed_(weights / "patch_embed.proj", encoder.sizes.hidden_size,
                     layout_.size(shape().patch_size), false),
        rope_(config, 1e4, encoder.sizes.heads.head_dim, PatchRope::Form::kAcrossHalves,
              parts.modules.backend()),
        blocks_(make_layers(encoder, weights / "blocks")),
        ln_q_(make_tower_norm(encoder, weights / "merger.ln_q")),
        merger_({weights / "merger.mlp.0", block_width_, block_width_, true}, Activation::kGelu,
                {weights / "merger.mlp.2", parts.hidden_size, block_width_, true}) {}

  // In all of Qwen2.5-VL's layers but a few, a patch sees only a window of whole tokens.
  void read_windows(const Config& config) {
    const int size = config.get("window_size", 112);
    if (size < shape().token_size()) {
      config.fail("window_size",
                  fmt::format("is {}, but must be at least the {} pixels of a token. Correct it.",
                              size, shape().token_size()));
    }
    const int side = size / shape().token_size() * shape().block_size;
    const auto full = config.get("fullatt_block_indexes", std::vector{7, 15, 23, 31});
    for (int index = 0; index < num_layers(); ++index) {
      if (std::ranges::count(full, index) == 0) blocks_[index].attend_in_windows(side);
    }
  }

  [[nodiscard]] Tensor embed(const TilePass& pass) const override {
    return patch_embed_(pass.patch_rows(), cut_patches(pass, layout_));
  }

  [[nodiscard]] int num_layers() const override { return static_cast<int>(blocks_.size()); }
  void run_layer(int index, const TilePass& pass, Tensor hidden) const override {
    blocks_[index].forward(pass, hidden, &rope_);
  }

  [[nodiscard]] Tensor project(const TilePass& pass, Tensor hidden) const override {
    return merger_(pass.token_rows(), join_blocks(pass, ln_q_(pass.patch_rows(), hidden)));
  }

 private:
  PatchLayout layout_;
  int block_width_;
  Linear patch_embed_;
  PatchRope rope_;
  std::vector<EncoderLayer> blocks_;
  Norm ln_q_;
  UngatedMlp merger_;
};

}  // namespace

std::unique_ptr<Vision> make_qwen2_vl_vision(const VisionParts& parts) {
  const Config config = vision_config_of(parts.config);
  // Here hidden_size is the decoder's, and the MLP's width is a multiple of the tower's.
  EncoderConfig encoder{
      kQwen2Names, read_tower_sizes(config, {1280, {}, 32, 16, "depth", "num_heads", "embed_dim"}),
      read_activation(config, "hidden_act", "quick_gelu")};
  encoder.sizes.intermediate_size =
      encoder.sizes.hidden_size * read_size(config, "mlp_ratio", 4, 16);
  return std::make_unique<Qwen2Vision>(parts, config, encoder,
                                       claim_tree(parts.modules, {"visual"}));
}

std::unique_ptr<Vision> make_qwen2_5_vl_vision(const VisionParts& parts) {
  const Config config = vision_config_of(parts.config);
  EncoderConfig encoder{
      .names = kQwen2Names,
      .sizes = read_tower_sizes(config, {3584, 3420, 32, 16, "depth", "num_heads"}),
      .activation = read_activation(config, "hidden_act", "silu"),
      .has_rms_norms = true};
  encoder.names.gated_mlp = "mlp";
  auto vision =
      std::make_unique<Qwen2Vision>(parts, config, encoder, claim_tree(parts.modules, {"visual"}));
  vision->read_windows(config);
  return vision;
}

}  // namespace graft
