#pragma once

#include <vector>

#include "layers/step.h"
#include "modules/module_table.h"

namespace graft {

// The gain of a norm or parameter module for a segment's rows: their adapter's copy, if it has one.
inline const Vector& gain_of(const Module& module, const Segment& segment) {
  const auto& saved = segment.override_of(module).gain;
  return saved ? *saved : *module.gain;
}

// The longest runs of rows for which vector_of(segment) is the same vector.
template <class VectorOf>
std::vector<VectorSegment> runs_by_vector(const Rows& rows, const VectorOf& vector_of) {
  std::vector<VectorSegment> runs;
  for (const Segment& segment : rows.segments) {
    const Vector* vector = &vector_of(segment);
    if (runs.empty() || runs.back().vector != vector) runs.push_back({segment.begin, 0, vector});
    runs.back().end = segment.end;
  }
  return runs;
}

inline std::vector<VectorSegment> runs_by_gain(const Rows& rows, const Module& module) {
  return runs_by_vector(
      rows, [&](const Segment& segment) -> const Vector& { return gain_of(module, segment); });
}

// A small checkpoint tensor that is not a module's weight or bias, like a bare nn.Parameter.
class Parameter {
 public:
  Parameter(const WeightScope& scope, const Shape& shape)
      : module_(&scope.table->add_parameter(scope.name, shape)) {}

  [[nodiscard]] const Vector& of(const Segment& segment) const {
    return gain_of(*module_, segment);
  }

  // Multiplies the columns of x by this parameter, in place.
  void scale(const Rows& rows, Tensor x) const {
    for (const VectorSegment& run : runs_by_gain(rows, *module_)) {
      rows.backend->scale_columns(x.slice(run.begin, run.end), *run.vector);
    }
  }

  // Adds this parameter to each row of x, in place.
  void shift(const Rows& rows, Tensor x) const {
    for (const VectorSegment& run : runs_by_gain(rows, *module_)) {
      rows.backend->shift_columns(x.slice(run.begin, run.end), *run.vector);
    }
  }

  // A new tensor with this parameter in each row.
  [[nodiscard]] Tensor repeated(const Rows& rows) const {
    const Tensor out = rows.allocate(module_->rows);
    rows.backend->write(std::vector<float>(product(out.rows, out.cols)), out);
    shift(rows, out);
    return out;
  }

 private:
  const Module* module_;
};

}  // namespace graft
