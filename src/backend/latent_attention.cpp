#include "backend/latent_attention.h"

#include <algorithm>

namespace graft {
namespace {

// The use of a matrix's transpose. (B A)' = A'B', so LoRA's factors trade places.
WeightUse use_of_transpose(const CanonicalWeight& weight, WeightUse use) {
  if (use == WeightUse::kAdapterA) return WeightUse::kAdapterB;
  if (use == WeightUse::kAdapterB) return WeightUse::kAdapterA;
  const bool has_floats = weight.is_dense() || std::holds_alternative<Fp8Form>(weight.form);
  return has_floats ? use : WeightUse::kDequantized;
}

const SplitWeight& as_split(const Weight* weight) {
  return *static_cast<const SplitWeight*>(weight);
}

// The key rows' gain is applied to the queries beforehand. Their bias adds the same amount to all
// of a query's scores, and so has no effect.
Projection key_projection(const Projection& up, int head) {
  Projection keys{as_split(up.weight).keys(head)};
  if (up.terms.lora_a == nullptr) return keys;
  keys.terms = {.lora_a = as_split(up.terms.lora_b).keys(head),
                .lora_b = as_split(up.terms.lora_a).keys(0),
                .scale = up.terms.scale};
  return keys;
}

// The softmax weights sum to 1, so the value rows' bias passes through attention unchanged.
Projection value_projection(const Projection& up, const LatentShape& shape, int head) {
  const SplitWeight& weight = as_split(up.weight);
  Projection values{weight.values(head), up.terms};
  values.terms.first_output = (weight.first_head() + head) * shape.head_rows() + shape.key_dim;
  if (up.terms.lora_a == nullptr) return values;
  values.terms.lora_a = as_split(up.terms.lora_a).values(0);
  values.terms.lora_b = as_split(up.terms.lora_b).values(head);
  return values;
}

// Multiplies each query channel by the gain of its key row, in place.
void apply_key_gains(Backend& backend, const LatentAttentionOp& op) {
  const LatentShape& shape = op.shape;
  for (const auto& [begin, end, up] : op.segments) {
    if (up.terms.gain == nullptr) continue;
    const Arena::Scope scope(backend.arena());
    // The gains are ordered as the up-projection's rows, so the queries are spread out to match.
    const Tensor q = op.q.slice(begin, end).split_rows(shape.key_dim);
    const Tensor spread = backend.allocate(end - begin, shape.num_heads * shape.head_rows());
    backend.place_columns(q, 0, spread.split_rows(shape.head_rows()));
    backend.scale_columns(spread, *up.terms.gain);
    backend.copy_columns(spread.split_rows(shape.head_rows()), 0, q);
  }
}

// Applies projection_of(a segment's up-projection, head) to each head. x and out are [heads *
// tokens, channels], so that each matrix reads consecutive rows.
template <class ProjectionOf>
void project_heads(Backend& backend, const LatentAttentionOp& op, Tensor x, Tensor out,
                   const ProjectionOf& projection_of) {
  std::vector<LinearOp> ops;
  for (int head = 0, first = 0; first < x.rows; ++head, first += op.q.rows) {
    for (const auto& [begin, end, up] : op.segments) {
      const Projection next = projection_of(up, head);
      if (ops.empty() || ops.back().weight != next.weight) {
        ops.push_back({next.weight, {}, {}, first + begin});
      }
      LinearOp& last = ops.back();
      last.out = out.slice(last.first_row, first + end);
      LinearSegment& terms = last.segments.emplace_back(next.terms);
      terms.begin = first + begin - last.first_row;
      terms.end = first + end - last.first_row;
    }
  }
  backend.linear(x, ops);
}

// Some heads of x, which has `all_heads` in a row, as [tokens * heads, channels].
Tensor rows_of_heads(Backend& backend, Tensor x, int all_heads, int first_head, int num_heads) {
  const int width = x.cols / all_heads;
  if (num_heads == all_heads) return x.split_rows(width);
  const Tensor kept = backend.allocate(x.rows, num_heads * width);
  backend.copy_columns(x, first_head * width, kept);
  return kept.split_rows(width);
}

}  // namespace

SplitWeight::SplitWeight(const Backend& backend, const CanonicalWeight& weight,
                         const LatentShape& shape, WeightUse use, int first_head, int num_heads)
    : Weight(weight.rows, weight.cols), first_head_(first_head) {
  const auto add = [&](const CanonicalWeight& keys, const CanonicalWeight& values) {
    keys_.push_back(backend.make_weight(transpose_of(keys), use_of_transpose(keys, use)));
    values_.push_back(backend.make_weight(values, use));
    size_bytes_ += keys_.back()->size_bytes() + values_.back()->size_bytes();
  };
  if (use == WeightUse::kAdapterA) {
    add(weight, weight);
    return;
  }
  for (int head = first_head; head < first_head + num_heads; ++head) {
    const CanonicalWeight both = rows_of(weight, head * shape.head_rows(), shape.head_rows());
    add(rows_of(both, 0, shape.key_dim), rows_of(both, shape.key_dim, shape.value_dim));
  }
}

void attend_to_latents(Backend& backend, const LatentAttentionOp& op, KvStore& store) {
  AttentionOp attention{.k = op.latents, .sequences = op.sequences, .scale = op.scale};
  if (op.q.rows == 0) return backend.attention(attention, store);

  const Arena::Scope scope(backend.arena());
  const LatentShape& shape = op.shape;
  const SplitWeight& any = as_split(op.segments.front().projection.weight);
  const int num_tokens = op.q.rows;
  const int num_heads = op.out.cols / shape.value_dim;
  const int latent_dim = any.cols();
  const int head_dim = latent_dim + op.rotated_q.cols / shape.num_heads;
  const auto kept_heads = [&](Tensor x) {
    return rows_of_heads(backend, x, shape.num_heads, any.first_head(), num_heads);
  };
  // Each stage reads one of two buffers and writes the other.
  const int num_rows = num_tokens * num_heads;
  const int widest = std::max({head_dim, shape.key_dim, shape.value_dim});
  float* const first = backend.allocate(num_rows, widest).data;
  float* const second = backend.allocate(num_rows, widest).data;

  apply_key_gains(backend, op);
  const Tensor queries{first, num_rows, shape.key_dim};
  const Tensor absorbed{second, num_rows, latent_dim};
  backend.transpose_rows(kept_heads(op.q), num_tokens, queries);
  project_heads(backend, op, queries, absorbed, key_projection);

  attention.q = {first, num_tokens, num_heads * head_dim};
  attention.out = {second, num_tokens, num_heads * latent_dim};
  backend.transpose_rows(absorbed, num_heads, attention.q.split_rows(head_dim));
  backend.place_columns(kept_heads(op.rotated_q), latent_dim, attention.q.split_rows(head_dim));
  backend.attention(attention, store);

  const Tensor mixed{first, num_rows, latent_dim};
  const Tensor values{second, num_rows, shape.value_dim};
  backend.transpose_rows(attention.out.split_rows(latent_dim), num_tokens, mixed);
  project_heads(backend, op, mixed, values,
                [&](const Projection& up, int head) { return value_projection(up, shape, head); });
  backend.transpose_rows(values, num_heads, op.out.split_rows(shape.value_dim));
}

std::unique_ptr<Weight> Backend::make_split_weight(const CanonicalWeight& weight,
                                                   const LatentShape& shape, WeightUse use) const {
  return std::make_unique<SplitWeight>(*this, weight, shape, use, 0, shape.num_heads);
}

void Backend::latent_attention(const LatentAttentionOp& op, KvStore& store) {
  attend_to_latents(*this, op, store);
}

}  // namespace graft
