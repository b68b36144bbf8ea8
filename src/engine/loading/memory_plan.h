#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "backend/backend.h"
#include "cache/cache_size.h"
#include "graft/engine.h"

namespace graft {

struct MemoryFacts {
  std::size_t available_bytes = 0;  // before the weights were loaded; on a GPU, its budget
  std::size_t weight_bytes = 0;
  std::size_t step_bytes = 0;  // the temporaries of the largest step
  CacheCosts cache;
  int max_positions = 0;
  int max_chunk_tokens = 0;
};

struct MemoryPlan {
  int max_model_len = 0;
  int max_num_seqs = 0;  // less than the option, if recurrent states do not fit
  CacheSize cache;       // always enough for one sequence of max_model_len
  std::size_t cache_bytes = 0;
  std::optional<std::string> warning;
  // On a GPU, what is left free for adapters, and for graphs and the tensors that outlive a step.
  std::size_t adapter_bytes = 0;
  std::size_t reserve_bytes = 0;
};

// Sizes the cache. By default it gets up to half of the memory left after the weights and the
// largest step, since adapters and the front end need room too. It gets more if one sequence of an
// explicit --max-model-len needs more. Recurrent states get up to half of the cache. Throws
// OptionError, with the figures, if what the options ask for cannot fit.
MemoryPlan plan_memory(const EngineOptions& options, const MemoryFacts& facts);

// How much of a GPU one of the `num_sharers` ranks on it may take. Throws a gpu_refusal() if less
// than that is free.
std::size_t gpu_budget_bytes(const EngineOptions& options, const DeviceMemory& memory,
                             int num_sharers = 1);

// As plan_memory, but the cache gets all of the budget that adapters and the reserve leave. What
// does not fit is a gpu_refusal().
MemoryPlan plan_gpu_memory(const EngineOptions& options, const MemoryFacts& facts);

}  // namespace graft
