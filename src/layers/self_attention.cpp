#include "layers/self_attention.h"

#include <algorithm>
#include <array>
#include <utility>

namespace graft {

std::vector<const Module*> SelfAttention::readers() const {
  return modules_of(std::array{qkv_.q, qkv_.k, qkv_.v, qkv_.gate});
}

Tensor SelfAttention::mix(const Step& step, Tensor x, std::span<const Tensor> angles) const {
  return attend(step, project_columns(step.rows, x, std::array{qkv_.q, qkv_.k, qkv_.v, qkv_.gate}),
                angles);
}

Tensor SelfAttention::mix_output_rows(const Step& step, Tensor x,
                                      std::span<const Tensor> angles) const {
  if (step.output_rows.count() == step.rows.count()) return mix(step, x, angles);
  if (!attention_.has_cache()) return TokenMixer::mix_output_rows(step, x, angles);
  const int width = attention_.config().heads.query_size();
  const auto [k, v] = project_columns(step.rows, x, std::array{qkv_.k, qkv_.v});
  attend(step, {Tensor{nullptr, 0, width}, k, v}, angles);
  if (step.output_rows.count() == 0) return step.output_rows.allocate(width);

  const auto [q, gate] =
      project_columns(step.output_rows, step.keep_output_rows(x), std::array{qkv_.q, qkv_.gate});
  std::vector<Tensor> output_angles(angles.size());
  std::ranges::transform(angles, output_angles.begin(),
                         [&](Tensor all) { return step.keep_output_rows(all); });
  return attend(step.only_output_rows(), {q, {}, {}, gate}, output_angles);
}

Tensor SelfAttention::attend(const Step& step, const std::array<Tensor, 4>& projected,
                             std::span<const Tensor> angles) const {
  const auto transformed = [&](Tensor x, const std::vector<HeadOp>& ops) {
    if (x.rows == 0) return x;
    for (const HeadOp& op : ops) x = op(step.rows, x, angles);
    return x;
  };
  const Tensor q = transformed(projected[0], ops_.queries);
  const Tensor k = transformed(projected[1], ops_.keys);
  const Tensor v = transformed(projected[2], ops_.values);
  const Tensor out = attention_(step, q, k, v);
  const Tensor gate = projected[3];
  if (gate.rows == 0) return out;
  step.rows.backend->activate(gate, Activation::kSigmoid, out);
  return gate;
}

AttentionBuilder& AttentionBuilder::apply(const HeadOp& op) {
  ops.queries.push_back(op);
  ops.keys.push_back(op);
  return *this;
}

AttentionBuilder& AttentionBuilder::normalize_heads(const NormConfig& norm, const char* q_name,
                                                    const char* k_name) {
  ops.queries.push_back(normalize_with(RmsNorm(scope / q_name, config.heads.head_dim, norm)));
  if (!config.borrowed) {
    ops.keys.push_back(normalize_with(RmsNorm(scope / k_name, config.heads.head_dim, norm)));
  }
  return *this;
}

AttentionBuilder& AttentionBuilder::rotate(int rope, bool pairs_neighbours) {
  const Rotation rotation{config.heads.head_dim, pairs_neighbours};
  return apply([=](const Rows& rows, Tensor x, std::span<const Tensor> angles) {
    rows.backend->rotate(x, rotation, angles[rope]);
    return x;
  });
}

AttentionBuilder& AttentionBuilder::scale_queries() {
  ops.queries.emplace_back([](const Rows& rows, Tensor x, std::span<const Tensor> angles) {
    rows.backend->scale_rows(x, angles.back());
    return x;
  });
  return *this;
}

AttentionBuilder& AttentionBuilder::fuse_qkv(const Linear& fused) {
  const int q_size = config.heads.query_size();
  const int kv_size = config.heads.kv_size();
  qkv = {fused.columns(0, q_size), fused.columns(q_size, kv_size),
         fused.columns(q_size + kv_size, kv_size)};
  return *this;
}

std::unique_ptr<SelfAttention> AttentionBuilder::build() {
  const HeadShape& heads = config.heads;
  const PagedAttention attention(scope, config, *cache_plan, sinks);
  if (qkv.q.module == nullptr) qkv.q = projection("q_proj", heads.query_size()).columns();
  if (config.borrowed) {
    for (const char* name : {"k_proj", "v_proj", "k_norm"}) {
      scope.table->skip_tree((scope / name).name, "the layer reads another's keys and values");
    }
  } else {
    if (qkv.k.module == nullptr) qkv.k = projection("k_proj", heads.kv_size()).columns();
    if (qkv.v.module == nullptr) qkv.v = projection("v_proj", heads.kv_size()).columns();
  }
  if (!o_proj) o_proj.emplace(scope / "o_proj", hidden_size, heads.query_size(), o_bias);
  scope.table->ledger().skip((scope / "rotary_emb.inv_freq").name,
                             "RoPE's frequencies are computed from the config");
  // A norm on the values would undo their scales.
  if (qkv.v.module != nullptr && ops.values.empty()) {
    scope.table->add_fold({qkv.v.module, {&o_proj->module()}, heads.head_dim, qkv.v.first});
  }
  return std::make_unique<SelfAttention>(qkv, std::move(ops), attention, *o_proj);
}

}  // namespace graft
