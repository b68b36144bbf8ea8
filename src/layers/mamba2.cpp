#include "layers/mamba2.h"

#include "layers/state_run.h"

namespace graft {

Mamba2::Mamba2(const WeightScope& scope, const Mamba2Config& config, CachePlan& plan)
    : config_(config),
      in_proj_(scope / "in_proj",
               config.shape.x_size() + config.shape.xbc_size() + config.shape.num_heads,
               config.hidden_size, config.has_bias),
      out_proj_(scope / "out_proj", config.hidden_size, config.shape.x_size(), config.has_bias),
      conv1d_(scope / "conv1d", config.shape.xbc_size(), config.conv, plan),
      a_log_(scope / "A_log", {config.shape.num_heads}),
      dt_bias_(scope / "dt_bias", {config.shape.num_heads}),
      d_(scope / "D", {config.shape.num_heads}),
      group_norm_(scope.table->backend(), config.shape.x_size() / config.shape.num_groups,
                  config.eps),
      norm_(&scope.table->add_norm((scope / "norm").name, config.shape.x_size())),
      store_(plan.add_state(config.shape.state_size())) {
  scope.table->add_fold({norm_, {&out_proj_.module()}});
}

Tensor Mamba2::mix(const Step& step, Tensor x, std::span<const Tensor> /*angles*/) const {
  const Rows& rows = step.rows;
  const ScanShape& shape = config_.shape;
  const Tensor projected = in_proj_(rows, x);
  const Tensor xbc = conv1d_(step, projected, shape.x_size());
  const Tensor dt = rows.columns(projected, shape.x_size() + shape.xbc_size(), shape.num_heads);
  const Tensor scanned = rows.allocate(shape.x_size());
  for (const StateRun& run : state_runs(step, {&a_log_, &dt_bias_, &d_})) {
    rows.backend->selective_scan({.shape = shape,
                                  .xbc = run.of(xbc),
                                  .dt = run.of(dt),
                                  .a_log = &a_log_.of(*run.segment),
                                  .dt_bias = &dt_bias_.of(*run.segment),
                                  .d = &d_.of(*run.segment),
                                  .out = run.of(scanned),
                                  .sequences = run.spans,
                                  .min_step = config_.min_step,
                                  .max_step = config_.max_step},
                                 step.cache->state_store(store_));
  }
  const Tensor gated = rows.columns(projected, 0, shape.x_size());
  rows.backend->activate(gated, Activation::kSilu, scanned);
  group_norm_.in_place(*rows.backend, gated);
  for (const VectorSegment& run : runs_by_gain(rows, *norm_)) {
    rows.backend->scale_columns(gated.slice(run.begin, run.end), *run.vector);
  }
  return gated;
}

}  // namespace graft
