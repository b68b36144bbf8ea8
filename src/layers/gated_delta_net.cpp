#include "layers/gated_delta_net.h"

#include "layers/state_run.h"

namespace graft {
namespace {

Tensor side_by_side(const Rows& rows, std::span<const Tensor> parts) {
  if (parts.size() == 1) return parts.front();
  int cols = 0;
  for (const Tensor& part : parts) cols += part.cols;
  const Tensor all = rows.allocate(cols);
  int first = 0;
  for (const Tensor& part : parts) {
    rows.backend->place_columns(part, first, all);
    first += part.cols;
  }
  return all;
}

}  // namespace

GatedDeltaNet::GatedDeltaNet(const WeightScope& scope, const DeltaNetConfig& config,
                             const DeltaColumns& inputs, CachePlan& plan)
    : shape_(config.shape),
      inputs_(inputs.qkv),
      out_proj_(scope / "out_proj", config.hidden_size, shape_.value_size(), false),
      conv1d_(scope / "conv1d", shape_.qkv_size(), config.conv, plan),
      a_log_(scope / "A_log", {shape_.num_value_heads}),
      dt_bias_(scope / "dt_bias", {shape_.num_value_heads}),
      norm_(scope / "norm", shape_.value_dim, config.eps),
      store_(plan.add_state(shape_.state_size())) {
  inputs_.insert(inputs_.end(), {inputs.z, inputs.b, inputs.a});
  scope.table->keep_dense(inputs.b.module->name);
  scope.table->keep_dense(inputs.a.module->name);
  scope.table->add_fold({&norm_.module(), {&out_proj_.module()}, shape_.value_dim});
}

Tensor GatedDeltaNet::mix(const Step& step, Tensor x, std::span<const Tensor> /*angles*/) const {
  const Rows& rows = step.rows;
  std::vector<Tensor> inputs(inputs_.size());
  project_columns(rows, x, inputs_, inputs);
  const std::size_t num_parts = inputs.size() - 3;
  const Tensor z = inputs[num_parts];
  const Tensor b = inputs[num_parts + 1];
  const Tensor a = inputs[num_parts + 2];
  const Tensor convolved = conv1d_(step, side_by_side(rows, std::span(inputs).first(num_parts)));
  const Tensor recalled = rows.allocate(shape_.value_size());
  for (const StateRun& run : state_runs(step, {&a_log_, &dt_bias_})) {
    rows.backend->delta_rule(
        {shape_, run.of(convolved), run.of(a), run.of(b), &a_log_.of(*run.segment),
         &dt_bias_.of(*run.segment), run.of(recalled), run.spans},
        step.cache->state_store(store_));
  }
  rows.backend->activate(z, Activation::kSilu, norm_(rows, recalled));
  return z;
}

}  // namespace graft
