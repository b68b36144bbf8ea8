#pragma once

#include "layers/step.h"
#include "modules/module_table.h"

namespace graft {

// The gain of a norm or parameter module for a segment's rows: their adapter's copy, if it has one.
inline const Vector& gain_of(const Module& module, const Segment& segment) {
  const auto& saved = segment.override_of(module).gain;
  return saved ? *saved : *module.gain;
}

// A small tensor that stands alone in a checkpoint.
class Parameter {
 public:
  Parameter(const WeightScope& scope, const Shape& shape)
      : module_(&scope.table->add_parameter(scope.name, shape)) {}

  [[nodiscard]] const Vector& of(const Segment& segment) const {
    return gain_of(*module_, segment);
  }

  // Multiplies the columns of x by it, in place.
  void scale(const Rows& rows, Tensor x) const {
    for (const Segment& segment : rows.segments) {
      rows.backend->scale_columns(x.slice(segment.begin, segment.end), of(segment));
    }
  }

  // Adds it to each row of x, in place.
  void shift(const Rows& rows, Tensor x) const {
    for (const Segment& segment : rows.segments) {
      rows.backend->shift_columns(x.slice(segment.begin, segment.end), of(segment));
    }
  }

 private:
  const Module* module_;
};

}  // namespace graft
