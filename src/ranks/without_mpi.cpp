#include <string>

#include "ranks/remote_engine.h"

namespace graft {

std::unique_ptr<EngineCore> make_remote_engine(const EngineOptions& /*options*/,
                                               Outbox& /*outbox*/) {
  throw OptionError(
      std::string("--tensor-parallel-size above 1 needs MPI, but graft was built without it. ") +
      kHowToInstallMpi);
}

}  // namespace graft
