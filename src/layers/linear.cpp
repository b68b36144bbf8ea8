#include "layers/linear.h"

namespace graft {

Tensor Linear::operator()(const Rows& rows, Tensor x) const {
  return apply_together(rows, x, *this).front();
}

LinearOp Linear::plan(const Rows& rows) const {
  LinearOp op{module_->weight.get(), rows.allocate(module_->rows)};
  for (const Segment& segment : rows.segments) {
    LinearSegment& terms = op.segments.emplace_back(LinearSegment{segment.begin, segment.end});
    terms.bias = module_->bias.get();
    if (segment.adapter == nullptr) continue;
    const ModuleOverride& change = segment.adapter->override_of(*module_);
    terms.lora_a = change.lora_a.get();
    terms.lora_b = change.lora_b.get();
    terms.scale = change.scale;
  }
  return op;
}

}  // namespace graft
