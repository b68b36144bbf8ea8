#include "layers/paged_attention.h"

#include <cmath>

namespace graft {
namespace {

KvLayout layout_of(const WeightScope& scope, const HeadShape& heads) {
  KvLayout layout{heads.num_kv_heads, heads.head_dim};
  if (auto scales = scope.table->reader().read_kv_scales(scope.name, heads.num_kv_heads)) {
    layout.key_scales = std::move(scales->key);
    layout.value_scales = std::move(scales->value);
  }
  return layout;
}

}  // namespace

PagedAttention::PagedAttention(const WeightScope& scope, const HeadShape& heads,
                               std::optional<int> window, CachePlan& cache_plan)
    : cache_slot_(cache_plan.add(layout_of(scope, heads), {window})),
      scale_(static_cast<float>(1.0 / std::sqrt(heads.head_dim))),
      window_(window) {}

Tensor PagedAttention::operator()(const Step& step, Tensor q, Tensor k, Tensor v) const {
  const Tensor out = step.rows.allocate(q.cols);
  step.rows.backend->attention({q, k, v, out, step.sequences[cache_slot_.group], scale_, {window_}},
                               step.cache->store(cache_slot_.store));
  return out;
}

}  // namespace graft
