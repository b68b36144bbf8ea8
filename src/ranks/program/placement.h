#pragma once

#include "base/process_limits.h"
#include "ranks/program/peers.h"

namespace graft {

// Binds this process to its share of the cores that it was started on, and returns its share of
// the machine. Shares follow the machine's NUMA nodes and caches, and memory comes from the node
// that first touches it.
ProcessLimits take_share_of_machine(const Peers& peers);

}  // namespace graft
