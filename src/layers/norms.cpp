#include "layers/norms.h"

#include "layers/parameter.h"

namespace graft {

Tensor RmsNorm::operator()(const Rows& rows, Tensor x) const {
  const Tensor out = rows.allocate(x.cols);
  const int size = module_->rows;
  std::vector<VectorSegment> gains = runs_by_gain(rows, *module_);
  for (VectorSegment& run : gains) {
    run.begin *= x.cols / size;
    run.end *= x.cols / size;
  }
  rows.backend->rms_norm_by_segment(x.split_rows(size), gains, eps_, out.split_rows(size));
  return out;
}

Tensor PlainRmsNorm::operator()(const Rows& rows, Tensor x) const {
  const Tensor out = rows.allocate(x.cols);
  rows.backend->rms_norm(x.split_rows(size_), *ones_, eps_, out.split_rows(size_));
  return out;
}

Tensor LayerNorm::normalize(const Rows& rows, Tensor x, Tensor residual, Tensor out) const {
  const int size = module_->rows;
  const int num_parts = x.cols / size;
  std::vector<NormSegment> runs;
  for (const Segment& segment : rows.segments) {
    const Vector* weight = &gain_of(*module_, segment);
    const auto& saved = segment.override_of(*module_).bias;
    const Vector* bias = saved ? saved.get() : module_->bias.get();
    if (runs.empty() || runs.back().weight != weight || runs.back().bias != bias) {
      runs.push_back({segment.begin * num_parts, 0, weight, bias});
    }
    runs.back().end = segment.end * num_parts;
  }
  rows.backend->layer_norm(
      {x.split_rows(size), residual.split_rows(size), out.split_rows(size), runs, eps_});
  return out;
}

Norm::Norm(const WeightScope& scope, int size, const NormConfig& config)
    : norm_(config.kind == NormKind::kLayerNorm ? Any(LayerNorm(scope, size, config.eps))
                                                : Any(RmsNorm(scope, size, config))) {}

}  // namespace graft
