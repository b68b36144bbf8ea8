#include "layers/paged_attention.h"

#include <cmath>
#include <utility>

namespace graft {
namespace {

CacheSlot declare_cache(const WeightScope& scope, const AttentionConfig& config, CachePlan& plan) {
  KvLayout layout{config.heads.num_kv_heads, config.heads.head_dim};
  if (auto scales =
          scope.table->reader().read_kv_scales(scope.name, layout.num_kv_heads, plan.is_fp8())) {
    layout.key_scales = std::move(scales->key);
    layout.value_scales = std::move(scales->value);
  }
  return config.borrowed ? *config.borrowed : plan.add(std::move(layout), config.attention_window);
}

}  // namespace

PagedAttention::PagedAttention(const WeightScope& scope, const AttentionConfig& config,
                               CachePlan& plan, std::optional<Parameter> sinks)
    : config_(config), sinks_(sinks) {
  const bool needs_cache = !config.is_bidirectional || config.score_cap ||
                           config.attention_window.chunk || config.borrowed || sinks;
  if (needs_cache) cache_slot_ = declare_cache(scope, config, plan);
}

Tensor PagedAttention::operator()(const Step& step, Tensor q, Tensor k, Tensor v) const {
  Backend& backend = *step.rows.backend;
  const Tensor out = backend.allocate(q.rows, config_.heads.query_size());
  const float scale =
      config_.scale.value_or(static_cast<float>(1.0 / std::sqrt(config_.heads.head_dim)));
  if (!cache_slot_) {
    backend.whole_attention({q, k, v, out, config_.heads.head_dim, step.inputs, scale,
                             config_.attention_window.window});
    return out;
  }
  AttentionOp op{.q = q,
                 .k = k,
                 .v = v,
                 .out = out,
                 .sequences = step.sequences[cache_slot_->group],
                 .scale = scale,
                 .attention_window = config_.attention_window,
                 .has_bidirectional_images = config_.has_bidirectional_images,
                 .score_cap = config_.score_cap};
  if (sinks_ && q.rows > 0) op.sinks = sinks_->repeated(step.rows);
  backend.attention(op, step.cache->store(cache_slot_->store));
  return op.out;
}

}  // namespace graft
