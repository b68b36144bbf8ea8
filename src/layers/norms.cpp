#include "layers/norms.h"

#include "layers/parameter.h"

namespace graft {
namespace {

// Normalizes each module.rows-wide slice of each row with the gain of the row's adapter, in one op.
void normalize_parts(const Rows& rows, const Module& module, float eps, Tensor x, Tensor out) {
  std::vector<VectorSegment> gains = runs_by_gain(rows, module);
  const int num_parts = x.cols / module.rows;
  for (VectorSegment& run : gains) {
    run.begin *= num_parts;
    run.end *= num_parts;
  }
  rows.backend->rms_norm_by_segment(x.split_rows(module.rows), gains, eps,
                                    out.split_rows(module.rows));
}

}  // namespace

Tensor RmsNorm::operator()(const Rows& rows, Tensor x) const {
  const Tensor out = rows.allocate(x.cols);
  normalize_parts(rows, *module_, eps_, x, out);
  return out;
}

Tensor PlainRmsNorm::operator()(const Rows& rows, Tensor x) const {
  const Tensor out = rows.allocate(x.cols);
  rows.backend->rms_norm(x.split_rows(size_), *ones_, eps_, out.split_rows(size_));
  return out;
}

Tensor LayerNorm::operator()(const Rows& rows, Tensor x) const {
  const Tensor out = rows.allocate(x.cols);
  const int size = module_->rows;
  rows.backend->center(x.split_rows(size), out.split_rows(size));
  normalize_parts(rows, *module_, eps_, out, out);
  const auto bias_of = [&](const Segment& segment) -> const Vector& {
    const auto& saved = segment.override_of(*module_).bias;
    return saved ? *saved : *module_->bias;
  };
  for (const VectorSegment& run : runs_by_vector(rows, bias_of)) {
    rows.backend->shift_columns(out.slice(run.begin, run.end).split_rows(size), *run.vector);
  }
  return out;
}

Norm::Norm(const WeightScope& scope, int size, const NormConfig& config)
    : norm_(config.kind == NormKind::kLayerNorm ? Any(LayerNorm(scope, size, config.eps))
                                                : Any(RmsNorm(scope, size, config))) {}

}  // namespace graft
