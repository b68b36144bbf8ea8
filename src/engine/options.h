#pragma once

#include "backend/operands.h"
#include "graft/engine.h"

namespace graft {

// These throw OptionError.
void check_options(const EngineOptions& options);
bool wants_reference_backend(const EngineOptions& options);
KvType kv_type_of(const EngineOptions& options);
bool wants_priorities(const EngineOptions& options);
LogprobsMode logprobs_mode_of(const EngineOptions& options);

}  // namespace graft
