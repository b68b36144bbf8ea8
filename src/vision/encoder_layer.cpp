#include "vision/encoder_layer.h"

#include <cmath>
#include <numeric>

#include "layers/whole_attention.h"

namespace graft {
namespace {

std::unique_ptr<FeedForward> make_tower_mlp(const EncoderConfig& config, const WeightScope& scope) {
  const int size = config.sizes.hidden_size;
  const int width = config.sizes.intermediate_size;
  const bool has_bias = config.has_other_biases;
  if (config.names.gated_mlp == nullptr) {
    return std::make_unique<UngatedMlp>(
        Linear(scope / config.names.mlp_in, width, size, has_bias), config.activation,
        Linear(scope / config.names.mlp_out, size, width, has_bias));
  }
  return std::make_unique<GatedMlp>(scope / config.names.gated_mlp, size, width, has_bias,
                                    config.activation);
}

// The op needs each window's rows together, so they are gathered, and put back afterwards.
Tensor attend_by_window(Backend& backend, const PatchWindows& windows, WholeAttentionOp op) {
  for (Tensor* x : {&op.q, &op.k, &op.v}) {
    const Tensor gathered = backend.allocate(x->rows, x->cols);
    backend.gather_rows(*x, windows.order, gathered);
    *x = gathered;
  }
  op.out = backend.allocate(op.q.rows, op.q.cols);
  op.groups = windows.ranges;
  backend.whole_attention(op);
  backend.scatter_rows(op.out, windows.order, op.q);
  return op.q;
}

}  // namespace

Norm make_tower_norm(const EncoderConfig& config, const WeightScope& scope) {
  return {scope,
          config.sizes.hidden_size,
          {config.norm_eps, config.has_rms_norms ? NormKind::kRms : NormKind::kLayerNorm}};
}

EncoderLayer::EncoderLayer(const EncoderConfig& config, const WeightScope& scope)
    : heads_(config.sizes.heads),
      attention_norm_(make_tower_norm(config, scope / config.names.attention_norm)),
      output_(scope / config.names.attention / config.names.output, heads_.query_size(),
              heads_.query_size(), config.has_other_biases),
      mlp_norm_(make_tower_norm(config, scope / config.names.mlp_norm)),
      mlp_(make_tower_mlp(config, scope)) {
  const int size = config.sizes.hidden_size;
  const WeightScope attention = scope / config.names.attention;
  if (config.names.fused_qkv != nullptr) {
    qkv_.emplace_back(attention / config.names.fused_qkv, 3 * size, size, config.has_qkv_bias);
  } else {
    for (const char* name : {"q_proj", "k_proj", "v_proj"}) {
      qkv_.emplace_back(attention / name, size, size, config.has_qkv_bias);
    }
  }
  if (config.qk_norm_eps) {
    q_norm_.emplace(attention / "q_norm", size, *config.qk_norm_eps);
    k_norm_.emplace(attention / "k_norm", size, *config.qk_norm_eps);
  }
  if (config.names.attention_scale != nullptr) {
    attention_scale_.emplace(scope / config.names.attention_scale, Shape{size});
    mlp_scale_.emplace(scope / config.names.mlp_scale, Shape{size});
  }
}

void EncoderLayer::forward(const TilePass& pass, Tensor hidden, const PatchRope* rope) const {
  const Rows rows = pass.rows(hidden.rows);
  const auto add = [&](Tensor branch, const std::optional<Parameter>& factors) {
    if (factors) factors->scale(rows, branch);
    pass.backend->add_to(hidden, branch);
  };
  {
    const Arena::Scope temporaries(pass.backend->arena());
    add(attend(pass, attention_norm_(rows, hidden), rope), attention_scale_);
  }
  add((*mlp_)(rows, mlp_norm_(rows, hidden)), mlp_scale_);
}

std::array<Tensor, 3> EncoderLayer::project_qkv(const Rows& rows, Tensor x) const {
  if (qkv_.size() == 3) return apply_together(rows, x, qkv_[0], qkv_[1], qkv_[2]);
  const Tensor all = qkv_.front()(rows, x);
  const auto part = [&](int index) { return rows.columns(all, index * x.cols, x.cols); };
  return {part(0), part(1), part(2)};
}

Tensor EncoderLayer::attend(const TilePass& pass, Tensor x, const PatchRope* rope) const {
  const Rows rows = pass.rows(x.rows);
  auto [q, k, v] = project_qkv(rows, x);
  if (q_norm_) q = (*q_norm_)(rows, q);
  if (k_norm_) k = (*k_norm_)(rows, k);
  if (rope != nullptr) rope->rotate(pass, q, k);
  const float scale = 1 / std::sqrt(static_cast<float>(heads_.head_dim));
  if (window_side_) {
    const WholeAttentionOp op{.q = q, .k = k, .v = v, .head_dim = heads_.head_dim, .scale = scale};
    return output_(rows, attend_by_window(*pass.backend, {pass.patch_grid(), *window_side_}, op));
  }
  return output_(rows, attend_within(*pass.backend, q, k, v, heads_, x.rows, scale));
}

Tensor all_rows(const TilePass& pass, const Embedding& table) {
  std::vector<TokenId> indexes(table.module().rows);
  std::iota(indexes.begin(), indexes.end(), 0);
  return table(pass.rows(table.module().rows), indexes);
}

}  // namespace graft
