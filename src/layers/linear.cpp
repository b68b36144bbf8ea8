#include "layers/linear.h"

#include <algorithm>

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

std::vector<const Module*> modules_of(std::span<const OutputColumns> parts) {
  std::vector<const Module*> modules;
  for (const OutputColumns& part : parts) {
    if (part.module != nullptr && std::ranges::count(modules, part.module) == 0) {
      modules.push_back(part.module);
    }
  }
  return modules;
}

void project_columns(const Rows& rows, Tensor x, std::span<const OutputColumns> parts,
                     std::span<Tensor> outs) {
  const std::vector<const Module*> modules = modules_of(parts);
  std::vector<Tensor> wholes(modules.size());
  apply_linears(rows, x, modules, wholes);
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const OutputColumns& part = parts[i];
    if (part.module == nullptr) continue;
    const Tensor whole = wholes[std::ranges::find(modules, part.module) - modules.begin()];
    const bool is_first_user =
        std::ranges::count(parts.first(i), part.module, &OutputColumns::module) == 0;
    if (part.count == whole.cols && is_first_user) {
      outs[i] = whole;
      continue;
    }
    const int period = part.period == 0 ? whole.cols : part.period;
    outs[i] = rows.allocate(whole.cols / period * part.count);
    rows.backend->copy_columns(whole.split_rows(period), part.first,
                               outs[i].split_rows(part.count));
  }
}

}  // namespace graft
