#pragma once

#include <functional>
#include <string>
#include <vector>

#include "backend/cuda/stream.h"

namespace graft::cuda {

// A small computation with fixed inputs that any backend can run, for the self-test.
struct Trial {
  std::string name;
  // With `in_pieces` the rows are computed in several calls, which must not change a bit.
  std::function<std::vector<float>(Backend& backend, bool in_pieces)> run;
  // Whether every sum is of small integers, and so the same on any hardware in any order.
  bool is_exact = false;
  std::vector<Tuning> variants;  // tunings that select other kernels than the default does
};

// Together the trials run every tensor-core kernel, and one kernel of each other kind.
std::vector<Trial> self_test_trials();

}  // namespace graft::cuda
