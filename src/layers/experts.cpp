#include "layers/experts.h"

namespace graft {

Router::Router(const WeightScope& scope, const ExpertsConfig& config, bool has_bias)
    : linear_(scope, config.form.num_experts, config.form.hidden_size, has_bias) {
  scope.table->keep_dense(scope.name);
}

Experts::Experts(const WeightScope& scope, const ExpertsConfig& config,
                 const Adjustments& adjustments)
    : config_(config),
      adjustments_(adjustments),
      layer_(&scope.table->add_experts(scope.name, config.form)) {
  // Scales pass from up to down only if the gating is linear in up.
  if (config.gating.limit || config.gating.up_offset != 0) return;
  for (const ExpertModules& expert : layer_->experts) {
    if (expert.up != nullptr) scope.table->add_fold({expert.up, {expert.down}});
  }
}

std::vector<const Module*> Experts::readers() const {
  std::vector<const Module*> modules;
  for (const ExpertModules& expert : layer_->experts) {
    modules.push_back(expert.gate);
    if (expert.up != nullptr) modules.push_back(expert.up);
  }
  return modules;
}

Tensor Experts::operator()(const Rows& rows, Tensor x, Tensor logits) const {
  std::vector<ExpertSegment> segments;
  for (const Segment& segment : rows.segments) {
    const auto vector_of = [&](const std::optional<Parameter>& parameter) {
      return parameter ? &parameter->of(segment) : nullptr;
    };
    const ExpertSegment next{
        segment.begin, segment.end,
        segment.adapter == nullptr ? layer_->bank.get() : &segment.adapter->bank_of(*layer_),
        vector_of(adjustments_.expert_scales), vector_of(adjustments_.selection_bias)};
    if (segments.empty() || segments.back().bank != next.bank ||
        segments.back().expert_scales != next.expert_scales ||
        segments.back().selection_bias != next.selection_bias) {
      segments.push_back(next);
    }
    segments.back().end = segment.end;
  }
  const Tensor out = rows.allocate(x.cols);
  rows.backend->experts({x, logits, out, config_.router, config_.gating, segments});
  return out;
}

}  // namespace graft
