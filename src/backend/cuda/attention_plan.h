#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/kernels/attention.h"

// Builds the tables that the attention kernels read from an op's sequences. Each table is uploaded
// once per submission, at an address that depends only on the numbers of rows and tasks.

namespace graft::cuda {

// The most scratch memory that the partial results of one op take.
inline constexpr std::size_t kMaxPartialBytes = std::size_t{30} << 20;

struct AttentionPlan {
  const KeyRange* visible = nullptr;
  const AttentionTask* tasks = nullptr;  // the longest first
  // A power of two, so that CUDA graphs recur as sequences grow.
  int num_tasks = 0;
  int most_rows = 0;  // the largest num_rows of any task
  std::size_t num_partial_floats = 0;
};

// The cache slot of each row of op.k, in the format of CacheWrite::slots.
const std::int32_t* plan_slots(CudaBackend& backend, const AttentionOp& op);

// For each row of the op, its index in its group.
const std::int32_t* plan_query_indexes(CudaBackend& backend, const WholeAttentionOp& op);

// A task has at most `max_rows` rows. If that is 0, the plan has no tasks. With `lookahead`, a
// token sees at most that many of the keys after its own.
AttentionPlan plan_attention(CudaBackend& backend, const AttentionOp& op, const CacheView& cache,
                             int max_rows, std::optional<int> lookahead = {});

}  // namespace graft::cuda
