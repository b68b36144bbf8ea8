#pragma once

#include <memory>

#include "engine/engine_core.h"
#include "engine/outbox.h"

namespace graft {

// Starts an MPI job of options.tensor_parallel_size ranks, and speaks to it from outside, so that
// this process outlives a rank. `outbox` must outlive the engine. Throws CheckpointError, or
// OptionError, as when graft was built without MPI.
std::unique_ptr<EngineCore> make_remote_engine(const EngineOptions& options, Outbox& outbox);

// The end of an error that says that a part of MPI is missing.
inline constexpr const char* kHowToInstallMpi =
    "On Debian or Ubuntu, run `apt-get install libopenmpi-dev openmpi-bin libhwloc-dev "
    "libcereal-dev`, and then install graft again with pip's --no-cache-dir and --force-reinstall. "
    "`./run setup` does both.";

}  // namespace graft
