#pragma once

#include <memory>
#include <span>
#include <vector>

#include "engine/loading/loaded_model.h"
#include "engine/scheduling/sequence.h"
#include "graft/engine.h"

namespace graft {

// Checks requests against the model, and makes a sequence for each of their choices. Throws
// RequestError.
std::vector<std::unique_ptr<Sequence>> make_sequences(std::vector<Request> requests,
                                                      std::span<const RequestId> ids,
                                                      const EngineOptions& options,
                                                      const EngineInfo& info,
                                                      const LoadedModel& loaded);

// Throws RequestError, with the reason, if the model takes no images.
const Vision& require_vision(const Model& model, const EngineOptions& options);

}  // namespace graft
