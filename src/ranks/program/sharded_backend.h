#pragma once

#include <memory>

#include "backend/backend.h"
#include "ranks/program/collective.h"

namespace graft {

// A backend that keeps and computes this rank's share of each matrix's outputs and of each layer's
// heads on `local`, and gathers the rest through `collective`. No sum crosses ranks, so every
// tensor has the bits that one process would give it. All ranks must call the same ops in the same
// order, except inside reserve_arena(), where nothing is gathered.
std::unique_ptr<Backend> make_sharded_backend(std::unique_ptr<Backend> local,
                                              Collective& collective);

}  // namespace graft
