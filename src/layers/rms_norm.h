#pragma once

#include "layers/step.h"
#include "modules/module_table.h"

namespace graft {

class RmsNorm {
 public:
  RmsNorm(const WeightScope& scope, int size, float eps)
      : module_(&scope.table->add_norm(scope.name, size)), eps_(eps) {}

  [[nodiscard]] const Module& module() const { return *module_; }

  // If x is a multiple of the norm's size wide, each part, such as a head, is normalized alone.
  Tensor operator()(const Rows& rows, Tensor x) const {
    const Tensor out = rows.allocate(x.cols);
    rows.for_each_run(
        [&](const Segment& a, const Segment& b) { return &gain_of(a) == &gain_of(b); },
        [&](std::span<const Segment> run) {
          const auto parts = [&](Tensor all) {
            return all.slice(run.front().begin, run.back().end).split_rows(module_->rows);
          };
          rows.backend->rms_norm(parts(x), gain_of(run.front()), eps_, parts(out));
        });
    return out;
  }

 private:
  [[nodiscard]] const Vector& gain_of(const Segment& segment) const {
    const auto& saved = segment.override_of(*module_).gain;
    return saved ? *saved : *module_->gain;
  }

  const Module* module_;
  float eps_;
};

}  // namespace graft
