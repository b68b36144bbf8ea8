#include "layers/self_attention.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

namespace graft {
namespace {

using QkNorm = AttentionConfig::QkNorm;

CacheSlot declare_cache(const WeightScope& scope, const AttentionConfig& config, CachePlan& plan) {
  KvLayout layout{config.heads.num_kv_heads, config.heads.head_dim};
  if (auto scales =
          scope.table->reader().read_kv_scales(scope.name, layout.num_kv_heads, plan.is_fp8())) {
    layout.key_scales = std::move(scales->key);
    layout.value_scales = std::move(scales->value);
  }
  return config.borrowed ? *config.borrowed : plan.add(std::move(layout), config.attention_window);
}

std::vector<const Module*> declare_projections(const WeightScope& scope,
                                               const AttentionConfig& config) {
  std::vector<const Module*> modules;
  const auto add = [&](const char* name, int outputs) {
    modules.push_back(&Linear(scope / name, outputs, config.hidden_size, config.qkv_bias).module());
  };
  add("q_proj", config.heads.query_size() * (config.has_output_gate ? 2 : 1));
  if (config.borrowed) {
    for (const char* name : {"k_proj", "v_proj", "k_norm"}) {
      scope.table->skip_tree((scope / name).name, "the layer reads another's keys and values");
    }
    return modules;
  }
  add("k_proj", config.heads.kv_size());
  if (!config.values_come_from_k_proj) add("v_proj", config.heads.kv_size());
  return modules;
}

// The first or second half of each head.
Tensor half_of_heads(const Rows& rows, Tensor x, int head_dim, int half) {
  const Tensor out = rows.allocate(x.cols / 2);
  rows.backend->copy_columns(x.split_rows(2 * head_dim), half * head_dim, out.split_rows(head_dim));
  return out;
}

}  // namespace

SelfAttention::SelfAttention(const WeightScope& scope, const AttentionConfig& config,
                             CachePlan& plan)
    : config_(config),
      cache_slot_(declare_cache(scope, config, plan)),
      projections_(declare_projections(scope, config)),
      o_proj_(scope / "o_proj", config.hidden_size, config.heads.query_size(), config.o_bias),
      plain_norm_(scope.table->backend(), config.heads.head_dim, config.norm.eps) {
  if (config.qk_norm == QkNorm::kBeforeRope) {
    q_norm_.emplace(scope / "q_norm", config.heads.head_dim, config.norm);
    if (!config.borrowed) k_norm_.emplace(scope / "k_norm", config.heads.head_dim, config.norm);
  }
  scope.table->ledger().skip((scope / "rotary_emb.inv_freq").name,
                             "RoPE's frequencies are computed from the config");
  if (projections_.size() == 3 && !config.normalizes_values) {
    scope.table->add_fold({projections_.back(), {&o_proj_.module()}, config.heads.head_dim});
  }
}

Tensor SelfAttention::encode(const Rows& rows, Tensor x, const std::optional<RmsNorm>& norm,
                             std::span<const Tensor> angles) const {
  if (norm) x = (*norm)(rows, x);
  if (config_.rope) {
    rows.backend->rotate(x, {config_.heads.head_dim, config_.pairs_neighbours},
                         angles[*config_.rope]);
  }
  return config_.qk_norm == QkNorm::kPlainAfterRope ? plain_norm_(rows, x) : x;
}

Tensor SelfAttention::mix(const Step& step, Tensor x, std::span<const Tensor> angles) const {
  std::array<Tensor, 3> qkv;
  apply_linears(step.rows, x, projections_, qkv);
  return attend(step, qkv[0], qkv[1], qkv[2], angles);
}

Tensor SelfAttention::mix_output_rows(const Step& step, Tensor x,
                                      std::span<const Tensor> angles) const {
  if (step.output_rows.count() == step.rows.count()) return mix(step, x, angles);
  const std::span<const Module* const> projections = projections_;
  std::array<Tensor, 2> kv;
  apply_linears(step.rows, x, projections.subspan(1), kv);
  attend(step, {nullptr, 0, config_.heads.query_size()}, kv[0], kv[1], angles);
  if (step.output_rows.count() == 0) return step.output_rows.allocate(config_.heads.query_size());

  Tensor queries;
  apply_linears(step.output_rows, step.keep_output_rows(x), projections.first(1), {&queries, 1});
  std::vector<Tensor> output_angles(angles.size());
  std::ranges::transform(angles, output_angles.begin(),
                         [&](Tensor all) { return step.keep_output_rows(all); });
  return attend(step.only_output_rows(), queries, {}, {}, output_angles);
}

Tensor SelfAttention::attend(const Step& step, Tensor queries, Tensor k, Tensor v,
                             std::span<const Tensor> angles) const {
  const Rows& rows = step.rows;
  const int head_dim = config_.heads.head_dim;
  const bool is_gated = config_.has_output_gate && queries.rows > 0;
  Tensor q = is_gated ? half_of_heads(rows, queries, head_dim, 0) : queries;
  if (q.rows > 0) {
    q = encode(rows, q, q_norm_, angles);
    if (config_.scales_queries) rows.backend->scale_rows(q, angles.back());
  }
  if (k.rows > 0) {
    if (config_.values_come_from_k_proj) v = rows.columns(k, 0, k.cols);
    if (config_.normalizes_values) v = plain_norm_(rows, v);
    k = encode(rows, k, k_norm_, angles);
  }

  const Tensor out = rows.backend->allocate(q.rows, q.cols);
  rows.backend->attention({q, k, v, out, step.sequences[cache_slot_.group],
                           config_.scale.value_or(static_cast<float>(1.0 / std::sqrt(head_dim))),
                           config_.attention_window, config_.has_bidirectional_images},
                          step.cache->store(cache_slot_.store));
  if (!is_gated) return out;
  const Tensor gate = half_of_heads(rows, queries, head_dim, 1);
  rows.backend->activate(gate, Activation::kSigmoid, out);
  return gate;
}

}  // namespace graft
