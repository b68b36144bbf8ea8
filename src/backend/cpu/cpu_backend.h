#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/cpu/kernel_table.h"
#include "base/thread_pool.h"

namespace graft {

// The tuned backend. It keeps weights as wide as they were stored, and rounds the KV cache and
// float32 adapters to 16 bits. With `int8_rounding` it also rounds to int8 the inputs of integer
// and codebook weights, codebooks themselves, and a dense head.
std::unique_ptr<Backend> make_cpu_backend(ThreadPool& pool, const cpu::KernelTable& kernels,
                                          bool int8_rounding);

}  // namespace graft
