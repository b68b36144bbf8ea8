#include "layers/experts.h"

namespace graft {
namespace {

// The picks of one expert, as consecutive rows.
struct Group {
  Rows rows;
  std::vector<int> picks;  // indexes into the routing
  int first_row = 0;

  [[nodiscard]] Tensor share_of(Tensor all) const {
    return all.slice(first_row, first_row + rows.count());
  }
};

std::vector<Group> group_by_expert(const Rows& rows, const Routing& routing,
                                   const ExpertsConfig& config) {
  std::vector<Group> groups(config.num_experts);
  for (const Segment& segment : rows.segments) {
    const int end = segment.end * config.num_picks;
    for (int pick = segment.begin * config.num_picks; pick < end; ++pick) {
      Group& group = groups[routing.experts[pick]];
      group.rows.append(1, segment.adapter);
      group.picks.push_back(pick);
    }
  }
  for (std::size_t i = 1; i < groups.size(); ++i) {
    groups[i].first_row = groups[i - 1].first_row + groups[i - 1].rows.count();
  }
  return groups;
}

}  // namespace

Router::Router(const WeightScope& scope, const ExpertsConfig& config)
    : linear_(scope, config.num_experts, config.hidden_size, false),
      num_picks_(config.num_picks),
      score_(config.score) {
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

Tensor Experts::operator()(const Rows& rows, Tensor x, const Routing& routing) const {
  Backend& backend = *rows.backend;
  const Tensor out = rows.allocate(x.cols);
  const Arena::Scope temporaries(backend.arena());

  const std::vector<Group> groups = group_by_expert(rows, routing, config_);
  const int num_picks = static_cast<int>(routing.experts.size());
  std::vector<int> sources;  // for each grouped row, its row of x
  std::vector<float> input_weights;
  std::vector<int> places(num_picks);  // for each pick, its grouped row
  for (const Group& group : groups) {
    for (const int pick : group.picks) {
      places[pick] = static_cast<int>(sources.size());
      sources.push_back(pick / config_.num_picks);
      input_weights.push_back(config_.weighs_inputs ? routing.weights[pick] : 1.0F);
    }
  }

  const Tensor grouped = backend.allocate(num_picks, x.cols);
  const Tensor gate = backend.allocate(num_picks, config_.intermediate_size);
  const Tensor up = backend.allocate(num_picks, config_.intermediate_size);
  std::vector<LinearOp> widen;
  std::vector<LinearOp> narrow;
  for (std::size_t i = 0; i < groups.size(); ++i) {
    const Group& group = groups[i];
    plan_linear(*experts_[i].gate, group.rows, group.first_row, group.share_of(gate), widen);
    plan_linear(*experts_[i].up, group.rows, group.first_row, group.share_of(up), widen);
    plan_linear(*experts_[i].down, group.rows, group.first_row, group.share_of(grouped), narrow);
  }
  backend.mix_rows(x, sources, input_weights, grouped);
  backend.gated_linear(grouped, widen, gate, up, config_.activation);
  backend.linear(gate, narrow);
  backend.mix_rows(grouped, places,
                   config_.weighs_inputs ? std::vector<float>(num_picks, 1.0F) : routing.weights,
                   out);
  return out;
}

}  // namespace graft
