#include "layers/step.h"

#include <algorithm>

namespace graft {

Tensor Step::keep_output_rows(Tensor x) const {
  if (x.cols == 0) return x;
  const Tensor kept = output_rows.allocate(x.cols);
  rows.backend->gather_rows(x, output_indexes, kept);
  return kept;
}

Step Step::only_output_rows() const {
  Step narrow{.rows = output_rows, .cache = cache};
  for (const int row : output_indexes) narrow.positions.push_back(positions[row]);
  const auto num_outputs_before = [&](int row) {
    return static_cast<int>(std::ranges::lower_bound(output_indexes, row) - output_indexes.begin());
  };
  for (const std::vector<SequenceSpan>& group : sequences) {
    std::vector<SequenceSpan>& kept = narrow.sequences.emplace_back();
    for (const SequenceSpan& span : group) {
      const int first_row = num_outputs_before(span.first_row);
      const int count = num_outputs_before(span.first_row + span.num_tokens) - first_row;
      if (count == 0) continue;
      kept.push_back({first_row, count, span.first_index + span.num_tokens - count,
                      span.block_table, span.images});
    }
  }
  return narrow;
}

}  // namespace graft
