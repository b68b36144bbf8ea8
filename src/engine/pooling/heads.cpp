#include "engine/pooling/heads.h"

#include <algorithm>

#include "layers/linear.h"

namespace graft {
namespace {

Rows rows_of_one_adapter(Backend& backend, const LoraAdapter* adapter, int count) {
  return {&backend, {{0, count, adapter}}};
}

Tensor apply_dense(Backend& backend, const DenseLayer& layer, Tensor x) {
  const LinearOp op{layer.weight.get(),
                    backend.allocate(x.rows, layer.weight->rows()),
                    {{.begin = 0, .end = x.rows, .bias = layer.bias.get()}}};
  backend.linear(x, {&op, 1});
  if (layer.activation != Activation::kIdentity) backend.activate(op.out, layer.activation, {});
  if (layer.is_residual)
    backend.add_to(op.out, layer.shortcut ? multiply(backend, x, *layer.shortcut) : x);
  return op.out;
}

}  // namespace

bool Heads::has_layers(const LoraAdapter* adapter, Task task) const {
  const PoolingPlan& plan = plan_of(adapter);
  return plan.uses_dense(task) || plan.uses_family_head || plan.label_tokens;
}

Tensor Heads::operator()(Backend& backend, const LoraAdapter* adapter, Task task, Tensor x) const {
  const PoolingPlan& plan = plan_of(adapter);
  if (plan.label_tokens) return score_by_tokens(backend, adapter, *plan.label_tokens, x);
  if (plan.uses_dense(task)) {
    for (const DenseLayer& layer : plan.dense) x = apply_dense(backend, layer, x);
  }
  if (!plan.uses_family_head) return x;
  const Rows rows = rows_of_one_adapter(backend, adapter, x.rows);
  const HeadSpec& spec = task == Task::kTokenClassify ? specs_.of_tokens : specs_.of_sequence;
  for (std::size_t i = 0; i < spec.size(); ++i) {
    x = Linear(*plan.basis.head_for(task)[i])(rows, x);
    if (spec[i].finish) x = spec[i].finish(rows, x);
  }
  return x;
}

// Computing every logit costs about as much as one more token of the input, and honours whatever
// the family or the adapter does to the head.
Tensor Heads::score_by_tokens(Backend& backend, const LoraAdapter* adapter,
                              const LabelTokens& tokens, Tensor x) const {
  constexpr int kRowsAtOnce = 32;
  const Tensor scores = backend.allocate(x.rows, static_cast<int>(tokens.ids.size()));
  for (int begin = 0; begin < x.rows; begin += kRowsAtOnce) {
    const Arena::Scope temporaries(backend.arena());
    const int end = std::min(begin + kRowsAtOnce, x.rows);
    const Rows rows = rows_of_one_adapter(backend, adapter, end - begin);
    const Tensor logits = model_.logits(rows, x.slice(begin, end));
    for (int label = 0; label < scores.cols; ++label) {
      const Tensor score = rows.columns(logits, tokens.ids[label], 1);
      if (tokens.baseline) {
        const Tensor baseline = rows.columns(logits, *tokens.baseline, 1);
        backend.scale(baseline, -1);
        backend.add_to(score, baseline);
      }
      backend.place_columns(score, label, scores.slice(begin, end));
    }
  }
  return scores;
}

}  // namespace graft
