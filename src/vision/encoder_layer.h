#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "layers/embedding.h"
#include "layers/linear.h"
#include "layers/mlp.h"
#include "layers/norms.h"
#include "layers/parameter.h"
#include "vision/patches.h"
#include "vision/tower_config.h"

namespace graft {

// What a checkpoint calls the parts of a layer.
struct EncoderNames {
  const char* attention_norm;
  const char* attention;
  const char* output;  // within the attention
  const char* mlp_norm;
  const char* fused_qkv = nullptr;  // in place of q_proj, k_proj and v_proj
  const char* mlp_in = "mlp.fc1";
  const char* mlp_out = "mlp.fc2";
  // The LayerScale parameters of the attention and MLP branches, if the tower has them.
  const char* attention_scale = nullptr;
  const char* mlp_scale = nullptr;
  // If set, holds gate_proj, up_proj and down_proj, in place of mlp_in and mlp_out.
  const char* gated_mlp = nullptr;
};

struct EncoderConfig {
  EncoderNames names;
  TowerSizes sizes;
  Activation activation = Activation::kGelu;
  float norm_eps = 1e-6F;
  bool has_rms_norms = false;  // in place of LayerNorms
  bool has_qkv_bias = true;
  bool has_other_biases = true;      // in the attention's output and in the MLP
  std::optional<float> qk_norm_eps;  // if set, q and k are RMS-normalized over all heads together
};

Norm make_tower_norm(const EncoderConfig& config, const WeightScope& scope);

// A vision transformer's layer: x += attention(norm x), then x += mlp(norm x).
class EncoderLayer {
 public:
  EncoderLayer(const EncoderConfig& config, const WeightScope& scope);

  // From now on a patch attends only within its square of `side` by `side` patches.
  void attend_in_windows(int side) { window_side_ = side; }

  // `rope` is null in a tower that has none.
  void forward(const TilePass& pass, Tensor hidden, const PatchRope* rope = nullptr) const;

 private:
  [[nodiscard]] std::array<Tensor, 3> project_qkv(const Rows& rows, Tensor x) const;
  [[nodiscard]] Tensor attend(const TilePass& pass, Tensor x, const PatchRope* rope) const;

  HeadShape heads_;
  std::optional<int> window_side_;
  Norm attention_norm_;
  std::vector<Linear> qkv_;  // one or three
  std::optional<RmsNorm> q_norm_;
  std::optional<RmsNorm> k_norm_;
  Linear output_;
  std::optional<Parameter> attention_scale_;
  Norm mlp_norm_;
  std::unique_ptr<FeedForward> mlp_;
  std::optional<Parameter> mlp_scale_;
};

// The layers are numbered under `scope`.
template <class Layer = EncoderLayer, class LayerConfig>
std::vector<Layer> make_layers(const LayerConfig& config, const WeightScope& scope) {
  std::vector<Layer> layers;
  layers.reserve(config.sizes.num_layers);
  for (int index = 0; index < config.sizes.num_layers; ++index) {
    layers.emplace_back(config, scope / index);
  }
  return layers;
}

// Learned position embeddings that a checkpoint stores as a bare tensor, with no ".weight".
inline Embedding bare_table(const WeightScope& scope, const Shape& shape) {
  return Embedding(scope.table->add_table(scope.name, shape));
}

Tensor all_rows(const TilePass& pass, const Embedding& table);

}  // namespace graft
