#pragma once

#include <memory>
#include <vector>

#include "engine/engine_core.h"
#include "engine/outbox.h"

namespace graft {

// An engine in other processes, which can be lost while this one lives on. Once it is lost,
// failure() says why, and only then do its open requests end and its calls throw
// EngineStoppedError.
class RemoteCore : public EngineCore {
 public:
  // After a failure: whether its own work ended it, so that the same requests may end another. Not
  // so if it was killed or cut off. It may wait for the processes to exit.
  [[nodiscard]] virtual bool has_crashed() = 0;
};

struct Replica {
  std::unique_ptr<Outbox> outbox = std::make_unique<Outbox>();
  std::unique_ptr<RemoteCore> core;  // posts to `outbox`
};

using Replicas = std::vector<Replica>;

}  // namespace graft
