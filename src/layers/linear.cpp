#include "layers/linear.h"

#include <algorithm>

namespace graft {
namespace {

const Weight* weight_of(const Module& module, const Segment& segment) {
  const auto& saved = segment.override_of(module).weight;
  return saved ? saved.get() : module.weight.get();
}

// The segments of `run` share a weight. The op counts rows from the run's first.
LinearOp plan(const Module& module, std::span<const Segment> run, Tensor out) {
  const int first = run.front().begin;
  LinearOp op{weight_of(module, run.front()), out.slice(first, run.back().end)};
  for (const Segment& segment : run) {
    const ModuleOverride& change = segment.override_of(module);
    op.segments.push_back({.begin = segment.begin - first,
                           .end = segment.end - first,
                           .lora_a = change.lora_a.get(),
                           .lora_b = change.lora_b.get(),
                           .scale = change.scale,
                           .gain = change.gain.get(),
                           .bias = change.bias ? change.bias.get() : module.bias.get()});
  }
  return op;
}

}  // namespace

Tensor Linear::operator()(const Rows& rows, Tensor x) const {
  return apply_together(rows, x, *this).front();
}

Tensor multiply(Backend& backend, Tensor x, const Weight& weight) {
  const LinearOp op{&weight, backend.allocate(x.rows, weight.rows()), {{0, x.rows}}};
  backend.linear(x, {&op, 1});
  return op.out;
}

void apply_linears(const Rows& rows, Tensor x, std::span<const Module* const> modules,
                   std::span<Tensor> outs) {
  // An adapter's own head can have another number of outputs than the model's.
  const Segment first = rows.segments.empty() ? Segment() : rows.segments.front();
  for (std::size_t i = 0; i < modules.size(); ++i) {
    outs[i] = rows.allocate(weight_of(*modules[i], first)->rows());
  }
  const auto share_weights = [&](const Segment& a, const Segment& b) {
    return std::ranges::all_of(modules, [&](const Module* module) {
      return weight_of(*module, a) == weight_of(*module, b);
    });
  };
  rows.for_each_run(share_weights, [&](std::span<const Segment> run) {
    std::vector<LinearOp> ops;
    ops.reserve(modules.size());
    for (std::size_t i = 0; i < modules.size(); ++i) ops.push_back(plan(*modules[i], run, outs[i]));
    rows.backend->linear(x.slice(run.front().begin, run.back().end), ops);
  });
}

}  // namespace graft
