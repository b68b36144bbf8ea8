#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/digest.h"
#include "replicas/replica.h"
#include "replicas/seating.h"

namespace graft {

// Starts one replica, and returns once it has loaded the model.
using Launch = std::function<std::unique_ptr<RemoteCore>(
    const EngineOptions& options, const Digest& identity, const Seating& seating, Outbox& outbox)>;

struct StartedReplicas {
  std::unique_ptr<EngineCore> engine;  // null if fewer than two could start
  std::vector<std::string> notes;
  std::vector<std::string> warnings;
};

// Starts as many of options.data_parallel_size replicas as can run and give the same bits, and
// warns of the rest. `num_cores` is this machine's. It throws nothing for a replica that fails: if
// the cause is in the model or the options, the caller's own start reports it.
StartedReplicas start_replicas(const EngineOptions& options, int num_cores, const Launch& launch,
                               Outbox& outbox);

}  // namespace graft
