#include "layers/linear.h"

namespace graft {
namespace {

const Weight* weight_of(const Module& module, const Segment& segment) {
  const auto& saved = segment.override_of(module).weight;
  return saved ? saved.get() : module.weight.get();
}

}  // namespace

void plan_linear(const Module& module, const Rows& rows, int first_row, Tensor out,
                 std::vector<LinearOp>& ops) {
  const auto share_weight = [&](const Segment& a, const Segment& b) {
    return weight_of(module, a) == weight_of(module, b);
  };
  rows.for_each_run(share_weight, [&](std::span<const Segment> run) {
    const int first = run.front().begin;
    LinearOp& op = ops.emplace_back(LinearOp{
        weight_of(module, run.front()), out.slice(first, run.back().end), {}, first_row + first});
    for (const Segment& segment : run) {
      LinearSegment& terms =
          op.segments.emplace_back(segment.override_of(module).applied_to(module).terms);
      terms.begin = segment.begin - first;
      terms.end = segment.end - first;
    }
  });
}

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
  std::vector<LinearOp> ops;
  for (std::size_t i = 0; i < modules.size(); ++i) {
    outs[i] = rows.allocate(weight_of(*modules[i], first)->rows());
    plan_linear(*modules[i], rows, 0, outs[i], ops);
  }
  rows.backend->linear(x, ops);
}

}  // namespace graft
