#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/kernels/attention.h"

// Turns the sequences of an attention op into the tables that its kernels read. Each table is put
// once in a submission, and its address depends only on the number of rows and tasks.

namespace graft::cuda {

// The most scratch memory that the partial results of one op take.
inline constexpr std::size_t kMaxPartialBytes = std::size_t{30} << 20;

struct AttentionPlan {
  const KeyRange* visible = nullptr;
  const AttentionTask* tasks = nullptr;  // the longest first
  int num_tasks = 0;                     // a power of two, so that grids recur as sequences grow
  int most_rows = 0;                     // of one task
  std::size_t num_partial_floats = 0;
};

// Where each row of op.k goes, as CacheWrite::slots.
const std::int32_t* plan_slots(CudaBackend& backend, const AttentionOp& op);

// A task has at most `max_rows` rows. If that is 0, the plan has no tasks.
AttentionPlan plan_attention(CudaBackend& backend, const AttentionOp& op, const CacheView& cache,
                             int max_rows);

}  // namespace graft::cuda
