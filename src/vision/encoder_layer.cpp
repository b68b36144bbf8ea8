#include "vision/encoder_layer.h"

#include <cmath>
#include <numeric>

#include "layers/whole_attention.h"

namespace graft {

EncoderLayer::EncoderLayer(const EncoderConfig& config, const WeightScope& scope)
    : heads_(config.sizes.heads),
      attention_norm_(make_norm(config, scope / config.names.attention_norm)),
      output_(scope / config.names.attention / config.names.output, heads_.query_size(),
              heads_.query_size(), true),
      mlp_norm_(make_norm(config, scope / config.names.mlp_norm)),
      mlp_({scope / config.names.mlp_in, config.sizes.intermediate_size, config.sizes.hidden_size,
            true},
           config.activation,
           {scope / config.names.mlp_out, config.sizes.hidden_size, config.sizes.intermediate_size,
            true}) {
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
  add(mlp_(rows, mlp_norm_(rows, hidden)), mlp_scale_);
}

EncoderLayer::Norm EncoderLayer::make_norm(const EncoderConfig& config, const WeightScope& scope) {
  if (config.has_rms_norms) return RmsNorm(scope, config.sizes.hidden_size, config.norm_eps);
  return LayerNorm(scope, config.sizes.hidden_size, config.norm_eps);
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
  return output_(rows, attend_within(*pass.backend, q, k, v, heads_, x.rows, scale));
}

Tensor all_rows(const TilePass& pass, const Embedding& table) {
  std::vector<TokenId> indexes(table.module().rows);
  std::iota(indexes.begin(), indexes.end(), 0);
  return table(pass.rows(table.module().rows), indexes);
}

}  // namespace graft
