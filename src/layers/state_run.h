#pragma once

#include <algorithm>
#include <initializer_list>
#include <vector>

#include "layers/parameter.h"

namespace graft {

// Consecutive sequences of a step that one recurrent op can take together.
struct StateRun {
  const Segment* segment = nullptr;  // the first one, which selects the run's parameters
  int first_row = 0;
  int num_rows = 0;
  std::vector<StateSpan> spans;  // with their rows counted from `first_row`

  [[nodiscard]] Tensor of(Tensor all) const { return all.slice(first_row, first_row + num_rows); }
};

// Cuts a step wherever an adapter has its own copy of one of `parameters`, of which some may be
// null. A copy applies to all of a sequence's rows.
inline std::vector<StateRun> state_runs(const Step& step,
                                        std::initializer_list<const Parameter*> parameters) {
  const auto are_alike = [&](const Segment& a, const Segment& b) {
    return std::ranges::all_of(parameters, [&](const Parameter* parameter) {
      return parameter == nullptr || &parameter->of(a) == &parameter->of(b);
    });
  };
  std::vector<StateRun> runs;
  step.rows.for_each_run(are_alike, [&](std::span<const Segment> segments) {
    StateRun& run = runs.emplace_back(StateRun{&segments.front()});
    for (const StateSpan& span : step.states) {
      if (span.first_row < run.segment->begin || span.first_row >= segments.back().end) continue;
      if (run.spans.empty()) run.first_row = span.first_row;
      run.spans.emplace_back(span).first_row = run.num_rows;
      run.num_rows += span.num_tokens;
    }
  });
  return runs;
}

}  // namespace graft
