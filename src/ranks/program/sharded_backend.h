#pragma once

#include <memory>

#include "backend/backend.h"
#include "ranks/program/peers.h"

namespace graft {

// A backend that keeps and computes this rank's share of each matrix's outputs and of each layer's
// heads on `local`, a HostBackend, and gathers the rest. No sum crosses ranks, so every tensor has
// the bits that one process would give it. All ranks must call the same ops in the same order.
std::unique_ptr<Backend> make_sharded_backend(std::unique_ptr<Backend> local, Peers& peers);

}  // namespace graft
