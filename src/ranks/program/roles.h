#pragma once

#include <filesystem>

#include "base/process_limits.h"
#include "engine/loading/loaded_model.h"
#include "ranks/program/peers.h"
#include "ranks/program/sharded_backend.h"

// What a rank does. No role returns: mpirun ends all ranks by a signal.

namespace graft {

// Rank 0 schedules, for the front end that listens at `address`.
[[noreturn]] void serve_front_end(Peers& peers, const ProcessLimits& limits,
                                  const std::filesystem::path& address);

// Every other rank executes rank 0's commands.
[[noreturn]] void follow(Peers& peers, const ProcessLimits& limits);

// A replica with no rank on the front end's machine has a process there that only passes messages
// between the front end and rank 0.
[[noreturn]] void relay(const Peers& peers, const std::filesystem::path& address);

// Settings for loading this rank's shard. All ranks pass the same `identity`, so that equal
// adapters have equal digests on all of them.
inline LoadSettings settings_for_a_share(Collective& collective, const Digest& identity) {
  return {.wrap_backend =
              [&collective](std::unique_ptr<Backend> local) {
                if (collective.peers().size() == 1) return local;
                return make_sharded_backend(std::move(local), collective);
              },
          .identity = identity,
          .gpu_index = collective.peers().seat().index,
          .num_local_ranks = collective.peers().seat().count};
}

}  // namespace graft
