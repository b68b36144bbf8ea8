#pragma once

#include <memory>

#include "engine/loaded_model.h"
#include "engine/sequence.h"
#include "graft/engine.h"

namespace graft {

// Checks a request against the model, and makes the sequence that runs it. Throws RequestError.
std::unique_ptr<Sequence> make_sequence(Request request, RequestId id, const EngineOptions& options,
                                        const EngineInfo& info, const LoadedModel& loaded);

// Throws RequestError, with the reason, if the model takes no images.
const Vision& require_vision(const Model& model, const EngineOptions& options);

}  // namespace graft
