#pragma once

#include <memory>

#include "engine/sequence.h"
#include "graft/engine.h"
#include "modules/module_table.h"

namespace graft {

// Checks a request against the model, and makes the sequence that runs it. Throws RequestError.
std::unique_ptr<Sequence> make_sequence(Request request, RequestId id, std::uint64_t engine_seed,
                                        const EngineInfo& info, const ModuleTable& modules);

}  // namespace graft
