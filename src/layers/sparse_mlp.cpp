#include "layers/sparse_mlp.h"

#include <algorithm>
#include <iterator>

namespace graft {

SparseMlp::SparseMlp(const WeightScope& scope, const char* router_name, const ExpertsConfig& config,
                     const Shared& shared)
    : router_(scope / router_name, config), experts_(scope / "experts", config) {
  if (shared.intermediate_size > 0) {
    shared_expert_.emplace(scope / "shared_expert", config.hidden_size, shared.intermediate_size,
                           false, config.activation);
  }
  if (shared.is_gated) {
    shared_expert_gate_.emplace(scope / "shared_expert_gate", 1, config.hidden_size, false);
    scope.table->keep_dense(shared_expert_gate_->module().name);
  }
}

std::vector<const Module*> SparseMlp::readers() const {
  std::vector<const Module*> modules;
  if (shared_expert_) modules = shared_expert_->readers();
  std::ranges::copy(experts_.readers(), std::back_inserter(modules));
  if (shared_expert_gate_) modules.push_back(&shared_expert_gate_->module());
  modules.push_back(&router_.module());
  return modules;
}

Tensor SparseMlp::operator()(const Rows& rows, Tensor x) const {
  const Tensor out = experts_(rows, x, router_(rows, x));
  if (!shared_expert_) return out;
  const Tensor shared = (*shared_expert_)(rows, x);
  if (shared_expert_gate_) {
    const Tensor gate = (*shared_expert_gate_)(rows, x);
    rows.backend->activate(gate, Activation::kSigmoid, {});
    rows.backend->scale_rows(shared, gate);
  }
  rows.backend->add_to(out, shared);
  return out;
}

}  // namespace graft
