#include <cstdio>
#include <cstdlib>
#include <exception>

#include "ranks/program/placement.h"
#include "ranks/program/roles.h"

// graft-rank SOCKET [SEAT...]: one process of a job. An engine starts it through mpirun.
int main(int argc, char** argv) {
  if (argc < 2) {
    std::fputs("graft starts this program itself. Use graft serve --tensor-parallel-size N.\n",
               stderr);
    return 2;
  }
  // Exit without unwinding, since detached threads still use objects on the main thread's stack.
  std::set_terminate([] {
    try {
      if (const auto thrown = std::current_exception()) std::rethrow_exception(thrown);
    } catch (const std::exception& exception) {
      std::fprintf(stderr, "graft-rank: %s\n", exception.what());
    }
    std::abort();
  });
  graft::Peers peers({argv + 2, argv + argc});
  if (peers.is_relay()) graft::relay(peers, argv[1]);
  const graft::ProcessLimits limits = graft::take_share_of_machine(peers);
  if (peers.rank() == 0) graft::serve_front_end(peers, limits, argv[1]);
  graft::follow(peers, limits);
}
