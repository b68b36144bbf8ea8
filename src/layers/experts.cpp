#include "layers/experts.h"

namespace graft {

Router::Router(const WeightScope& scope, const ExpertsConfig& config)
    : linear_(scope, config.num_experts, config.hidden_size, false) {
  scope.table->keep_dense(scope.name);
}

Experts::Experts(const WeightScope& scope, const ExpertsConfig& config)
    : config_(config),
      layer_(&scope.table->add_experts(scope.name, config.num_experts, config.hidden_size,
                                       config.intermediate_size, config.fused_is_transposed)) {}

std::vector<const Module*> Experts::readers() const {
  std::vector<const Module*> modules;
  for (const ExpertModules& expert : layer_->experts) {
    modules.insert(modules.end(), {expert.gate, expert.up});
  }
  return modules;
}

Tensor Experts::operator()(const Rows& rows, Tensor x, Tensor logits,
                           const Parameter* expert_scales) const {
  std::vector<ExpertSegment> segments;
  for (const Segment& segment : rows.segments) {
    const ExpertBank* bank =
        segment.adapter == nullptr ? layer_->bank.get() : &segment.adapter->bank_of(*layer_);
    const Vector* scales = expert_scales == nullptr ? nullptr : &expert_scales->of(segment);
    if (segments.empty() || segments.back().bank != bank ||
        segments.back().expert_scales != scales) {
      segments.push_back({segment.begin, segment.end, bank, scales});
    }
    segments.back().end = segment.end;
  }
  const Tensor out = rows.allocate(x.cols);
  rows.backend->experts({x,
                         logits,
                         out,
                         {.num_picks = config_.num_picks,
                          .score = config_.score,
                          .weighs_inputs = config_.weighs_inputs},
                         {config_.activation},
                         segments});
  return out;
}

}  // namespace graft
