#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <functional>
#include <utility>

#include "layers/activation.h"
#include "vision/encoder_layer.h"
#include "vision/qwen_processor.h"

namespace graft {
namespace {

constexpr EncoderNames kQwen3Names{.attention_norm = "norm1",
                                   .attention = "attn",
                                   .output = "proj",
                                   .mlp_norm = "norm2",
                                   .fused_qkv = "qkv",
                                   .mlp_in = "mlp.linear_fc1",
                                   .mlp_out = "mlp.linear_fc2"};

// Makes a token of each block of patches. The norm is over one patch or over the whole block.
class Qwen3Merger {
 public:
  Qwen3Merger(const WeightScope& scope, int norm_size, int block_width, int outputs)
      : norm_(scope / "norm", norm_size, 1e-6F),
        mlp_({scope / "linear_fc1", block_width, block_width, true}, Activation::kGelu,
             {scope / "linear_fc2", outputs, block_width, true}) {}

  Tensor operator()(const TilePass& pass, Tensor hidden) const {
    return mlp_(pass.token_rows(), norm_(pass.token_rows(), join_blocks(pass, hidden)));
  }

 private:
  LayerNorm norm_;
  UngatedMlp mlp_;
};

// Qwen3-VL's tower, and without taps, Qwen3.5's.
class Qwen3Vision final : public Vision {
 public:
  Qwen3Vision(const VisionParts& parts, const Config& config, const TowerSizes& sizes,
              const WeightScope& weights, std::vector<int> tapped_layers)
      : Vision(read_qwen_tokens(parts.config), make_qwen_processor(parts, config, 16)),
        layout_{read_block_size(config, "temporal_patch_size", 2)},
        table_side_(read_square_side(config, "num_position_embeddings", 2304)),
        block_width_(sizes.hidden_size * shape().patches_per_token()),
        patch_embed_(weights / "patch_embed.proj", sizes.hidden_size,
                     layout_.size(shape().patch_size), true),
        pos_embed_(weights / "pos_embed", table_side_ * table_side_, sizes.hidden_size),
        rope_(config, 1e4, sizes.heads.head_dim, PatchRope::Form::kAcrossHalves,
              parts.modules.backend()),
        blocks_(
            make_layers(EncoderConfig{kQwen3Names, sizes,
                                      read_activation(config, "hidden_act", "gelu_pytorch_tanh")},
                        weights / "blocks")),
        merger_(weights / "merger", sizes.hidden_size, block_width_, parts.hidden_size),
        tapped_layers_(std::move(tapped_layers)) {
    for (int tap = 0; tap < std::ssize(tapped_layers_); ++tap) {
      tap_mergers_.emplace_back(weights / "deepstack_merger_list" / tap, block_width_, block_width_,
                                parts.hidden_size);
    }
  }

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
    return merger_(pass, hidden);
  }

  [[nodiscard]] std::span<const int> tapped_layers() const override { return tapped_layers_; }
  [[nodiscard]] Tensor project_tap(int tap, const TilePass& pass, Tensor hidden) const override {
    return tap_mergers_[tap](pass, hidden);
  }

 private:
  PatchLayout layout_;
  int table_side_;
  int block_width_;
  Linear patch_embed_;
  Embedding pos_embed_;
  PatchRope rope_;
  std::vector<EncoderLayer> blocks_;
  Qwen3Merger merger_;
  std::vector<int> tapped_layers_;
  std::deque<Qwen3Merger> tap_mergers_;
};

std::vector<int> read_tapped_layers(const Config& config, int num_layers) {
  const char* key = "deepstack_visual_indexes";
  std::vector<int> layers = config.get(key, std::vector{8, 16, 24});
  const bool ascends = std::ranges::adjacent_find(layers, std::greater_equal()) == layers.end();
  if (!layers.empty() && (!ascends || layers.front() < 0 || layers.back() >= num_layers)) {
    config.fail(key, fmt::format("must list layers from 0 to {}, in ascending order. Correct it.",
                                 num_layers - 1));
  }
  return layers;
}

std::unique_ptr<Vision> make_qwen3_vision(const VisionParts& parts, bool has_taps) {
  const Config config = vision_config_of(parts.config);
  const TowerSizes sizes = read_tower_sizes(config, {1152, 4304, 27, 16, "depth", "num_heads"});
  return std::make_unique<Qwen3Vision>(
      parts, config, sizes, claim_tree(parts.modules, {"visual"}),
      has_taps ? read_tapped_layers(config, sizes.num_layers) : std::vector<int>());
}

}  // namespace

std::unique_ptr<Vision> make_qwen3_vl_vision(const VisionParts& parts) {
  return make_qwen3_vision(parts, true);
}

std::unique_ptr<Vision> make_qwen3_5_vision(const VisionParts& parts) {
  return make_qwen3_vision(parts, false);
}

}  // namespace graft
