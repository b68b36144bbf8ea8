#include "layers/step.h"

#include <algorithm>

namespace graft {

Tensor Step::keep_wanted(Tensor x) const {
  if (x.cols == 0) return x;
  const Tensor kept = wanted.allocate(x.cols);
  rows.backend->gather_rows(x, wanted_indexes, kept);
  return kept;
}

Step Step::only_wanted() const {
  Step narrow{.rows = wanted, .cache = cache};
  for (const int row : wanted_indexes) narrow.positions.push_back(positions[row]);
  const auto num_wanted_before = [&](int row) {
    return static_cast<int>(std::ranges::lower_bound(wanted_indexes, row) - wanted_indexes.begin());
  };
  for (const std::vector<SequenceSpan>& group : sequences) {
    std::vector<SequenceSpan>& kept = narrow.sequences.emplace_back();
    for (const SequenceSpan& span : group) {
      const int first_row = num_wanted_before(span.first_row);
      const int count = num_wanted_before(span.first_row + span.num_tokens) - first_row;
      if (count == 0) continue;
      kept.push_back({first_row, count, span.first_index + span.num_tokens - count,
                      span.block_table, span.images});
    }
  }
  return narrow;
}

}  // namespace graft
