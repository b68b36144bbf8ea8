#pragma once

#include <memory>

#include "backend/backend.h"
#include "ranks/program/collective.h"

namespace graft {

// Tensor parallelism as a backend wrapper. Each rank stores and computes, on `local`, its share of
// every matrix's outputs and every layer's heads, and all-gathers the rest through `collective`. No
// sum crosses ranks, so every tensor is bit-identical to a single process's. All ranks must call
// the same ops in the same order, except inside reserve_arena(), where nothing is gathered.
std::unique_ptr<Backend> make_sharded_backend(std::unique_ptr<Backend> local,
                                              Collective& collective);

}  // namespace graft
