#include "models/encoders/encoder_block.h"

#include <cmath>

namespace graft {

void EncoderAttention::mix(const Rows& rows, Tensor x, const AttentionContext& context,
                           Tensor mixed) const {
  Backend& backend = *rows.backend;
  const auto [q, k, v] = project_columns(rows, x, qkv);
  if (rope) {
    backend.rotate(q, {head_dim}, context.angles[*rope]);
    backend.rotate(k, {head_dim}, context.angles[*rope]);
  }
  for (const AttentionContext::Run& run : context.runs) {
    const auto [begin, end] = run.rows;
    backend.whole_attention({.q = q.slice(begin, end),
                             .k = k.slice(begin, end),
                             .v = v.slice(begin, end),
                             .out = mixed.slice(begin, end),
                             .head_dim = head_dim,
                             .groups = run.inputs,
                             .scale = 1 / std::sqrt(static_cast<float>(head_dim)),
                             .reach = reach,
                             .distance_bias = run.distance_bias});
  }
}

Tensor EncoderBlock::mix(const Rows& rows, Tensor hidden, const AttentionContext& context) const {
  const Tensor mixed = rows.allocate(hidden.cols);
  const Arena::Scope temporaries(rows.backend->arena());
  const Tensor x = is_pre_norm && attention_norm ? (*attention_norm)(rows, hidden) : hidden;
  attention.mix(rows, x, context, mixed);
  return mixed;
}

void EncoderBlock::finish(const Rows& rows, Tensor hidden, Tensor mixed) const {
  const Arena::Scope temporaries(rows.backend->arena());
  const Tensor attended = attention.output(rows, mixed);
  if (is_pre_norm) {
    rows.backend->add_to(hidden, attended);
    rows.backend->add_to(hidden, (*mlp)(rows, mlp_norm(rows, hidden)));
  } else {
    attention_norm.value().of_sum(rows, hidden, attended);
    mlp_norm.of_sum(rows, hidden, (*mlp)(rows, hidden));
  }
}

}  // namespace graft
