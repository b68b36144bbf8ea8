#pragma once

#include <memory>

#include "base/digest.h"
#include "replicas/replica.h"

namespace graft {

// One engine made of several that give the same bits. `identity` is the one that each was started
// with. `outbox` must outlive the engine.
std::unique_ptr<EngineCore> make_replica_set(Replicas replicas, const EngineOptions& options,
                                             const Digest& identity, Outbox& outbox);

}  // namespace graft
