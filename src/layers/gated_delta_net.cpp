#include "layers/gated_delta_net.h"

namespace graft {
namespace {

// The spans that start in rows [begin, end), with their rows counted from the first span's.
struct SpanRun {
  int first_row = 0;
  int num_rows = 0;
  std::vector<StateSpan> spans;

  SpanRun(std::span<const StateSpan> all, int begin, int end) {
    for (const StateSpan& span : all) {
      if (span.first_row < begin || span.first_row >= end) continue;
      if (spans.empty()) first_row = span.first_row;
      spans.emplace_back(span).first_row = num_rows;
      num_rows += span.num_tokens;
    }
  }

  [[nodiscard]] Tensor of(Tensor all) const { return all.slice(first_row, first_row + num_rows); }
};

}  // namespace

GatedDeltaNet::GatedDeltaNet(const WeightScope& scope, const DeltaNetConfig& config,
                             CachePlan& plan)
    : config_(config),
      in_proj_qkv_(scope / "in_proj_qkv", config.shape.qkv_size(), config.hidden_size, false),
      in_proj_z_(scope / "in_proj_z", config.shape.value_size(), config.hidden_size, false),
      in_proj_b_(scope / "in_proj_b", config.shape.num_value_heads, config.hidden_size, false),
      in_proj_a_(scope / "in_proj_a", config.shape.num_value_heads, config.hidden_size, false),
      out_proj_(scope / "out_proj", config.hidden_size, config.shape.value_size(), false),
      conv1d_(scope / "conv1d.weight", {config.shape.qkv_size(), 1, config.conv_width}),
      a_log_(scope / "A_log", {config.shape.num_value_heads}),
      dt_bias_(scope / "dt_bias", {config.shape.num_value_heads}),
      norm_(scope / "norm", config.shape.value_dim, config.eps),
      conv_store_(plan.add_state((config.conv_width - 1) * config.shape.qkv_size())),
      delta_store_(plan.add_state(config.shape.state_size())) {
  scope.table->keep_dense(in_proj_b_.module().name);
  scope.table->keep_dense(in_proj_a_.module().name);
  scope.table->add_fold({&norm_.module(), {&out_proj_.module()}, config.shape.value_dim});
}

std::vector<const Module*> GatedDeltaNet::readers() const {
  return {&in_proj_qkv_.module(), &in_proj_z_.module(), &in_proj_b_.module(), &in_proj_a_.module()};
}

Tensor GatedDeltaNet::mix(const Step& step, Tensor x, std::span<const Tensor> /*angles*/) const {
  const Rows& rows = step.rows;
  const auto projected = apply_together(rows, x, in_proj_qkv_, in_proj_z_, in_proj_b_, in_proj_a_);
  const Tensor convolved = rows.allocate(config_.shape.qkv_size());
  const Tensor recalled = rows.allocate(config_.shape.value_size());
  // An adapter may have its own copies of the small parameters, the same for all of a sequence.
  const auto share_parameters = [&](const Segment& a, const Segment& b) {
    return &conv1d_.of(a) == &conv1d_.of(b) && &a_log_.of(a) == &a_log_.of(b) &&
           &dt_bias_.of(a) == &dt_bias_.of(b);
  };
  rows.for_each_run(share_parameters, [&](std::span<const Segment> segments) {
    const auto& [qkv, z, b, a] = projected;
    const Segment& first = segments.front();
    const SpanRun run(step.states, first.begin, segments.back().end);
    rows.backend->convolve({run.of(qkv), &conv1d_.of(first), run.of(convolved), run.spans},
                           step.cache->state_store(conv_store_));
    rows.backend->activate(run.of(convolved), config_.conv_activation, {});
    rows.backend->delta_rule({config_.shape, run.of(convolved), run.of(a), run.of(b),
                              &a_log_.of(first), &dt_bias_.of(first), run.of(recalled), run.spans},
                             step.cache->state_store(delta_store_));
  });
  const Tensor gate = projected[1];
  rows.backend->activate(gate, Activation::kSilu, norm_(rows, recalled));
  return gate;
}

}  // namespace graft
