#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/cpu/kernel_table.h"
#include "base/thread_pool.h"

namespace graft {

// The optimized CPU backend. The KV cache is F16, and weights keep their stored bit width, except
// that float32 adapters and unquantized WeightUse::kPrefillLayer weights are rounded to int16, as
// are the activations that multiply them. `int8_rounding` does so for every adapter, and quantizes
// to int8 the activations that multiply integer and codebook weights, the codebooks themselves, and
// an unquantized LM head.
std::unique_ptr<Backend> make_cpu_backend(ThreadPool& pool, const cpu::KernelTable& kernels,
                                          bool int8_rounding);

}  // namespace graft
