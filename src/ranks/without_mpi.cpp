#include <string>

#include "ranks/remote_engine.h"

namespace graft {

std::unique_ptr<RemoteCore> make_remote_engine(const EngineOptions& /*options*/,
                                               const Digest& /*identity*/,
                                               const std::optional<Seating>& seating,
                                               Outbox& /*outbox*/) {
  throw OptionError(std::string(flag_that_needs_mpi(seating)) +
                    " above 1 needs MPI, but graft was built without it. " + kHowToInstallMpi);
}

}  // namespace graft
