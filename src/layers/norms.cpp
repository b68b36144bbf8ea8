#include "layers/norms.h"

#include "layers/parameter.h"

namespace graft {

Tensor RmsNorm::operator()(const Rows& rows, Tensor x) const {
  const Tensor out = rows.allocate(x.cols);
  const auto share_gain = [&](const Segment& a, const Segment& b) {
    return &gain_of(*module_, a) == &gain_of(*module_, b);
  };
  rows.for_each_run(share_gain, [&](std::span<const Segment> run) {
    const auto parts = [&](Tensor all) {
      return all.slice(run.front().begin, run.back().end).split_rows(module_->rows);
    };
    rows.backend->rms_norm(parts(x), gain_of(*module_, run.front()), eps_, parts(out));
  });
  return out;
}

Tensor PlainRmsNorm::operator()(const Rows& rows, Tensor x) const {
  const Tensor out = rows.allocate(x.cols);
  rows.backend->rms_norm(x.split_rows(size_), *ones_, eps_, out.split_rows(size_));
  return out;
}

Tensor LayerNorm::operator()(const Rows& rows, Tensor x) const {
  const Tensor out = rows.allocate(x.cols);
  for (const Segment& segment : rows.segments) {
    const auto parts = [&](Tensor all) {
      return all.slice(segment.begin, segment.end).split_rows(module_->rows);
    };
    const auto& saved_bias = segment.override_of(*module_).bias;
    rows.backend->center(parts(x), parts(out));
    rows.backend->rms_norm(parts(out), gain_of(*module_, segment), eps_, parts(out));
    rows.backend->shift_columns(parts(out), saved_bias ? *saved_bias : *module_->bias);
  }
  return out;
}

}  // namespace graft
