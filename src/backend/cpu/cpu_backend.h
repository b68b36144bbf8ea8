#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/cpu/kernel_table.h"
#include "base/thread_pool.h"

namespace graft {

// The optimized CPU backend. Weights keep their stored bit width; the KV cache and float32 adapters
// are rounded to 16 bits. `int8_rounding` also quantizes to int8 the activations that multiply
// integer and codebook weights, the codebooks themselves, and an unquantized LM head.
std::unique_ptr<Backend> make_cpu_backend(ThreadPool& pool, const cpu::KernelTable& kernels,
                                          bool int8_rounding);

}  // namespace graft
