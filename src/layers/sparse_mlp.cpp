#include "layers/sparse_mlp.h"

#include <algorithm>
#include <iterator>

namespace graft {

std::vector<const Module*> SparseMlp::readers() const {
  std::vector<const Module*> modules;
  if (shared_) modules = shared_->readers();
  std::ranges::copy(experts_.readers(), std::back_inserter(modules));
  if (shared_gate_) modules.push_back(&shared_gate_->module());
  modules.push_back(&router_.module());
  return modules;
}

Tensor SparseMlp::operator()(const Rows& rows, Tensor x) const {
  const Tensor out = experts_(rows, x, router_(rows, x));
  if (!shared_) return out;
  const Tensor shared = (*shared_)(rows, x);
  if (shared_gate_) {
    const Tensor gate = (*shared_gate_)(rows, x);
    rows.backend->activate(gate, Activation::kSigmoid, {});
    rows.backend->scale_rows(shared, gate);
  }
  rows.backend->add_to(out, shared);
  return out;
}

}  // namespace graft
