#include "layers/latent_attention.h"

#include <utility>

#include "graft/errors.h"

namespace graft {
namespace {

int query_size_of(const LatentAttentionConfig& config) {
  return config.heads.num_heads * (config.heads.key_dim + config.rotated_dim);
}

CacheSlot declare_latent_cache(const WeightScope& scope, const LatentAttentionConfig& config,
                               CachePlan& plan) {
  if (plan.type() == KvType::kInt8) {
    throw OptionError(
        "--kv-cache-dtype int8_per_token_head does not suit this model's latent attention: one "
        "scale would cover both a normalized latent and a key of any size. Use auto or fp8.");
  }
  KvLayout layout{.num_kv_heads = 1,
                  .head_dim = config.latent_dim + config.rotated_dim,
                  .latent_dim = config.latent_dim};
  if (auto scales = scope.table->reader().read_kv_scales(scope.name, 1, plan.is_fp8())) {
    layout.key_scales = std::move(scales->key);
  }
  return plan.add(std::move(layout), {});
}

}  // namespace

LatentAttention::LatentAttention(const WeightScope& scope, const LatentAttentionConfig& config,
                                 CachePlan& plan)
    : config_(config),
      cache_slot_(declare_latent_cache(scope, config, plan)),
      q_proj_(
          config.query_rank
              ? Linear(scope / "q_a_proj", *config.query_rank, config.hidden_size, config.has_bias)
              : Linear(scope / "q_proj", query_size_of(config), config.hidden_size, false)),
      kv_a_proj_(scope / "kv_a_proj_with_mqa", config.latent_dim + config.rotated_dim,
                 config.hidden_size, config.has_bias),
      kv_a_layernorm_(scope / "kv_a_layernorm", config.latent_dim, config.norm_eps),
      kv_b_proj_(&scope.table->add_split_linear((scope / "kv_b_proj").name, config.heads,
                                                config.latent_dim)),
      o_proj_(scope / "o_proj", config.hidden_size, config.heads.num_heads * config.heads.value_dim,
              config.has_bias) {
  if (config.query_rank) {
    q_expansion_ = {{scope / "q_a_layernorm", *config.query_rank, config.norm_eps},
                    {scope / "q_b_proj", query_size_of(config), *config.query_rank, false}};
    scope.table->add_fold({&q_expansion_->norm.module(), {&q_expansion_->q_b_proj.module()}});
  }
  scope.table->add_fold({&kv_a_layernorm_.module(), {kv_b_proj_}});
  scope.table->ledger().skip((scope / "rotary_emb.inv_freq").name,
                             "RoPE's frequencies are computed from the config");
}

Tensor LatentAttention::mix(const Step& step, Tensor x, std::span<const Tensor> angles) const {
  const auto [queries, latents] = apply_together(step.rows, x, q_proj_, kv_a_proj_);
  encode(step.rows, latents, angles.front());
  return attend(step, queries, latents, angles.front());
}

Tensor LatentAttention::mix_output_rows(const Step& step, Tensor x,
                                        std::span<const Tensor> angles) const {
  if (step.output_rows.count() == step.rows.count()) return mix(step, x, angles);
  const Tensor latents = kv_a_proj_(step.rows, x);
  encode(step.rows, latents, angles.front());
  const Tensor no_rows = attend(step, {}, latents, {});
  if (step.output_rows.count() == 0) return no_rows;
  return attend(step.only_output_rows(), q_proj_(step.output_rows, step.keep_output_rows(x)), {},
                step.keep_output_rows(angles.front()));
}

void LatentAttention::encode(const Rows& rows, Tensor latents, Tensor angles) const {
  const Tensor normalized = kv_a_layernorm_(rows, rows.columns(latents, 0, config_.latent_dim));
  rows.backend->place_columns(normalized, 0, latents);
  rows.backend->rotate(latents, {latents.cols, config_.pairs_neighbours, config_.latent_dim},
                       angles);
}

Tensor LatentAttention::attend(const Step& step, Tensor queries, Tensor latents,
                               Tensor angles) const {
  const Rows& rows = step.rows;
  Backend& backend = *rows.backend;
  const LatentShape& heads = config_.heads;
  std::vector<ProjectionSegment> segments;
  segments.reserve(rows.segments.size());
  for (const Segment& segment : rows.segments) {
    segments.push_back(
        {segment.begin, segment.end, segment.override_of(*kv_b_proj_).applied_to(*kv_b_proj_)});
  }
  LatentAttentionOp op{.shape = heads,
                       .latents = latents,
                       .out = backend.allocate(queries.rows, heads.num_heads * heads.value_dim),
                       .segments = segments,
                       .sequences = step.sequences[cache_slot_.group],
                       .scale = config_.scale};
  const Arena::Scope scope(backend.arena());
  if (queries.rows > 0) {
    if (q_expansion_) queries = q_expansion_->q_b_proj(rows, q_expansion_->norm(rows, queries));
    const Tensor by_head = queries.split_rows(heads.key_dim + config_.rotated_dim);
    op.q = rows.allocate(heads.num_heads * heads.key_dim);
    op.rotated_q = rows.allocate(heads.num_heads * config_.rotated_dim);
    backend.copy_columns(by_head, 0, op.q.split_rows(heads.key_dim));
    backend.copy_columns(by_head, heads.key_dim, op.rotated_q.split_rows(config_.rotated_dim));
    backend.rotate(op.rotated_q, {config_.rotated_dim, config_.pairs_neighbours}, angles);
  }
  backend.latent_attention(op, step.cache->store(cache_slot_.store));
  return op.out;
}

}  // namespace graft
