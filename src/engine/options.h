#pragma once

#include "backend/backend.h"
#include "base/process_limits.h"
#include "graft/engine.h"

namespace graft {

// These throw OptionError.
void check_options(const EngineOptions& options);
bool wants_reference_backend(const EngineOptions& options);
KvType kv_type_of(const EngineOptions& options);
bool wants_priorities(const EngineOptions& options);
LogprobsMode logprobs_mode_of(const EngineOptions& options);

int num_threads_of(const EngineOptions& options, const ProcessLimits& limits);

// The token budget of one step on this backend.
int step_tokens_of(const EngineOptions& options, const Backend& backend);

}  // namespace graft
