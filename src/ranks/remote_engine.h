#pragma once

#include <memory>
#include <optional>

#include "base/digest.h"
#include "replicas/replica.h"
#include "replicas/seating.h"

namespace graft {

// Starts an MPI job of options.tensor_parallel_size ranks, and speaks to it from outside, so that
// this process outlives a rank. `identity` becomes the model's ModuleTable::identity(). Only a
// replica has a `seating`, and only a replica is given up when it falls silent. `outbox` must
// outlive the engine. Throws CheckpointError, or OptionError, as when graft was built without MPI.
std::unique_ptr<RemoteCore> make_remote_engine(const EngineOptions& options, const Digest& identity,
                                               const std::optional<Seating>& seating,
                                               Outbox& outbox);

inline const char* flag_that_needs_mpi(const std::optional<Seating>& seating) {
  return seating ? "--data-parallel-size" : "--tensor-parallel-size";
}

// The end of an error that says that a part of MPI is missing.
inline constexpr const char* kHowToInstallMpi =
    "On Debian or Ubuntu, run `apt-get install libopenmpi-dev openmpi-bin libhwloc-dev "
    "libcereal-dev`, and then install graft again with pip's --no-cache-dir and --force-reinstall. "
    "`./run setup` does both.";

}  // namespace graft
