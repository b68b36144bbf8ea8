#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "graft/inspect.h"

namespace graft {

// Calls work(), and returns the fault of a checkpoint or adapter that it throws, if any.
template <class Work>
std::optional<Problem> attempt(const Work& work) {
  try {
    work();
    return std::nullopt;
  } catch (const OptionError&) {
    throw;
  } catch (const Error& error) {
    return Problem{error.fault(), error.subject(), error.what()};
  }
}

inline void record(const std::optional<Problem>& problem, std::vector<Problem>& problems) {
  if (!problem) return;
  const auto alike = std::ranges::find(problems, problem->fault, &Problem::fault);
  if (alike == problems.end()) {
    problems.push_back(*problem);
  } else {
    ++alike->count;
  }
}

}  // namespace graft
