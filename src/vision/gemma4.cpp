#include <cmath>

#include "layers/activation.h"
#include "layers/whole_attention.h"
#include "vision/encoder_layer.h"

namespace graft {
namespace {

struct Gemma4Config {
  TowerSizes sizes;
  Activation activation;
  float eps;
  bool is_clipped;
};

// Reads a clipping bound. Unlike any other parameter, a bound may be infinite.
float take_bound(const WeightScope& scope) {
  const StoredTensor& tensor = scope.table->ledger().take(scope.name);
  if (tensor.num_elements() != 1) tensor.require_shape({});
  float bound = 0;
  if (tensor.has_values) widen(tensor.dtype, tensor.bytes.data(), {&bound, 1});
  if (std::isnan(bound)) tensor.require_finite();
  return bound;
}

// A linear layer that may clamp its inputs and its outputs to stored bounds.
class ClippedLinear {
 public:
  ClippedLinear(const Gemma4Config& config, const WeightScope& scope, int outputs, int inputs)
      : linear_(scope / "linear", outputs, inputs, false) {
    if (!config.is_clipped) return;
    bounds_ = {take_bound(scope / "input_min"), take_bound(scope / "input_max"),
               take_bound(scope / "output_min"), take_bound(scope / "output_max")};
  }

  Tensor operator()(const Rows& rows, Tensor x) const {
    if (!bounds_) return linear_(rows, x);
    const Tensor in = rows.columns(x, 0, x.cols);
    rows.backend->clamp(in, bounds_->input_min, bounds_->input_max);
    const Tensor out = linear_(rows, in);
    rows.backend->clamp(out, bounds_->output_min, bounds_->output_max);
    return out;
  }

 private:
  struct Bounds {
    float input_min, input_max, output_min, output_max;
  };

  Linear linear_;
  std::optional<Bounds> bounds_;
};

// Unlike other towers' layers, this has the structure of a Gemma decoder layer.
class Gemma4Layer {
 public:
  Gemma4Layer(const Gemma4Config& config, const WeightScope& scope)
      : size_(config.sizes.hidden_size),
        heads_(config.sizes.heads),
        activation_(config.activation),
        input_layernorm_(scope / "input_layernorm", size_, config.eps),
        q_proj_(config, scope / "self_attn.q_proj", heads_.query_size(), size_),
        k_proj_(config, scope / "self_attn.k_proj", heads_.kv_size(), size_),
        v_proj_(config, scope / "self_attn.v_proj", heads_.kv_size(), size_),
        q_norm_(scope / "self_attn.q_norm", heads_.head_dim, config.eps),
        k_norm_(scope / "self_attn.k_norm", heads_.head_dim, config.eps),
        v_norm_(scope.table->backend(), heads_.head_dim, config.eps),
        o_proj_(config, scope / "self_attn.o_proj", size_, heads_.query_size()),
        post_attention_layernorm_(scope / "post_attention_layernorm", size_, config.eps),
        pre_feedforward_layernorm_(scope / "pre_feedforward_layernorm", size_, config.eps),
        gate_proj_(config, scope / "mlp.gate_proj", config.sizes.intermediate_size, size_),
        up_proj_(config, scope / "mlp.up_proj", config.sizes.intermediate_size, size_),
        down_proj_(config, scope / "mlp.down_proj", size_, config.sizes.intermediate_size),
        post_feedforward_layernorm_(scope / "post_feedforward_layernorm", size_, config.eps) {}

  void attend(const TilePass& pass, Tensor hidden, const PatchRope& rope) const {
    const Arena::Scope temporaries(pass.backend->arena());
    const Rows rows = pass.patch_rows();
    const Tensor x = input_layernorm_(rows, hidden);
    const Tensor q = q_norm_(rows, q_proj_(rows, x));
    const Tensor k = k_norm_(rows, k_proj_(rows, x));
    const Tensor v = v_norm_(rows, v_proj_(rows, x));
    rope.rotate(pass, q, k);
    const Tensor attended = attend_within(*pass.backend, q, k, v, heads_, x.rows, 1);
    pass.backend->add_to(hidden, post_attention_layernorm_(rows, o_proj_(rows, attended)));
  }

  void feed_forward(const Rows& rows, Tensor hidden) const {
    const Tensor x = pre_feedforward_layernorm_(rows, hidden);
    const Tensor gate = gate_proj_(rows, x);
    rows.backend->activate(gate, activation_, up_proj_(rows, x));
    rows.backend->add_to(hidden, post_feedforward_layernorm_(rows, down_proj_(rows, gate)));
  }

 private:
  int size_;
  HeadShape heads_;
  Activation activation_;
  RmsNorm input_layernorm_;
  ClippedLinear q_proj_, k_proj_, v_proj_;
  RmsNorm q_norm_, k_norm_;
  PlainRmsNorm v_norm_;
  ClippedLinear o_proj_;
  RmsNorm post_attention_layernorm_;
  RmsNorm pre_feedforward_layernorm_;
  ClippedLinear gate_proj_, up_proj_, down_proj_;
  RmsNorm post_feedforward_layernorm_;
};

Processor make_gemma4_processor(const VisionParts& parts, const Config& config) {
  const int patch_size = read_patch_size(config, 16);
  const PatchShape shape{patch_size, read_block_size(config, "pooling_kernel_size", 3),
                         patch_size * read_square_size(config, "position_embedding_size", 10240)};
  return {plan_gemma4, shape, ProcessorSettings::read(parts.side_configs),
          parts.mm_processor_kwargs};
}

// The whole image is one tile.
class Gemma4Vision final : public Vision {
 public:
  Gemma4Vision(const VisionParts& parts, const Config& config, const Gemma4Config& tower,
               const WeightScope& weights)
      : Vision({"<|image|>", "<|image|>", parts.config.find<int>("image_token_id"), "<|image|>"},
               make_gemma4_processor(parts, config)),
        size_(tower.sizes.hidden_size),
        num_positions_(shape().tile_size / shape().patch_size),
        input_proj_(weights / "patch_embedder.input_proj", size_,
                    PatchLayout().size(shape().patch_size), false),
        positions_(bare_table(weights / "patch_embedder.position_embedding_table",
                              {2, num_positions_, size_})),
        rope_(config, 100, tower.sizes.heads.head_dim, PatchRope::Form::kWithinHalves,
              parts.modules.backend()),
        layers_(make_layers<Gemma4Layer>(tower, weights / "encoder.layers")),
        projection_norm_(parts.modules.backend(), size_, tower.eps),
        projection_(claim_tree(parts.modules, {"embed_vision"}) / "embedding_projection",
                    parts.hidden_size, size_, false) {
    if (!config.get("standardize", false)) return;
    std_bias_.emplace(weights / "std_bias", Shape{size_});
    std_scale_.emplace(weights / "std_scale", Shape{size_});
  }

  [[nodiscard]] Tensor embed(const TilePass& pass) const override {
    const Rows rows = pass.patch_rows();
    const Tensor hidden = input_proj_(rows, cut_patches(pass, {.has_channels_last = true}));
    std::vector<TokenId> of_columns;
    std::vector<TokenId> of_rows;
    for (int patch = 0; patch < hidden.rows; ++patch) {
      of_columns.push_back(patch % pass.patch_grid().width);
      of_rows.push_back(num_positions_ + patch / pass.patch_grid().width);
    }
    pass.backend->add_to(hidden, positions_(rows, of_columns));
    pass.backend->add_to(hidden, positions_(rows, of_rows));
    return hidden;
  }

  [[nodiscard]] int num_layers() const override { return static_cast<int>(layers_.size()); }
  void run_layer(int index, const TilePass& pass, Tensor hidden) const override {
    layers_[index].attend(pass, hidden, rope_);
    layers_[index].feed_forward(pass.patch_rows(), hidden);
  }

  [[nodiscard]] Tensor project(const TilePass& pass, Tensor hidden) const override {
    const Rows rows = pass.token_rows();
    const Tensor pooled = pool_blocks(pass, hidden);
    // pooled * sqrt(size) - bias, as -(-pooled * sqrt(size) + bias) since shift() only adds.
    pass.backend->scale(pooled, -std::sqrt(static_cast<float>(size_)));
    if (std_bias_) std_bias_->shift(rows, pooled);
    pass.backend->scale(pooled, -1);
    if (std_scale_) std_scale_->scale(rows, pooled);
    return projection_(rows, projection_norm_(rows, pooled));
  }

 private:
  int size_;
  int num_positions_;
  Linear input_proj_;
  Embedding positions_;  // column embeddings, then row embeddings
  PatchRope rope_;
  std::vector<Gemma4Layer> layers_;
  std::optional<Parameter> std_bias_;
  std::optional<Parameter> std_scale_;
  PlainRmsNorm projection_norm_;
  Linear projection_;
};

}  // namespace

std::unique_ptr<Vision> make_gemma4_vision(const VisionParts& parts) {
  const Config config = vision_config_of(parts.config);
  Gemma4Config tower{read_tower_sizes(config, {768, 3072, 16, 12}),
                     read_activation(config, "hidden_activation", "gelu_pytorch_tanh"),
                     static_cast<float>(config.get("rms_norm_eps", 1e-6)),
                     config.get("use_clipped_linears", false)};
  HeadShape& heads = tower.sizes.heads;
  heads.head_dim = read_square_size(config, "head_dim", 64, kMaxCount);
  heads.num_kv_heads = read_square_size(config, "num_key_value_heads", 12);
  if (heads.num_heads % heads.num_kv_heads != 0) {
    config.fail("num_key_value_heads", "must divide num_attention_heads. Correct it.");
  }
  return std::make_unique<Gemma4Vision>(parts, config, tower,
                                        claim_tree(parts.modules, {"vision_tower"}));
}

}  // namespace graft
