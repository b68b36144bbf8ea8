#include "layers/experts.h"

namespace graft {

Router::Router(const WeightScope& scope, const ExpertsConfig& config)
    : linear_(scope, config.num_experts, config.hidden_size, false) {
  scope.table->keep_dense(scope.name);
}

Experts::Experts(const WeightScope& scope, const ExpertsConfig& config)
    : config_(config),
      experts_(scope.table->add_experts(scope.name, config.num_experts, config.hidden_size,
                                        config.intermediate_size, config.fused_is_transposed)) {}

std::vector<const Module*> Experts::readers() const {
  std::vector<const Module*> modules;
  for (const ExpertModules& expert : experts_)
    modules.insert(modules.end(), {expert.gate, expert.up});
  return modules;
}

Tensor Experts::operator()(const Rows& rows, Tensor x, Tensor logits,
                           const Parameter* expert_scales) const {
  std::vector<std::unique_ptr<ExpertBank>> banks;
  std::vector<ExpertSegment> segments;
  for (const Segment& segment : rows.segments) {
    const auto project = [&](const Module* module) {
      const ModuleOverride& change = segment.override_of(*module);
      return Projection{change.weight ? change.weight.get() : module->weight.get(),
                        {0, 0, change.lora_a.get(), change.lora_b.get(), change.scale,
                         change.gain.get(), change.bias ? change.bias.get() : module->bias.get()}};
    };
    std::vector<Expert> experts;
    for (const auto& [gate, up, down] : experts_) {
      experts.push_back({project(gate), project(up), project(down)});
    }
    banks.push_back(rows.backend->make_expert_bank(std::move(experts)));
    segments.push_back({segment.begin, segment.end, banks.back().get(),
                        expert_scales != nullptr ? &expert_scales->of(segment) : nullptr});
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
