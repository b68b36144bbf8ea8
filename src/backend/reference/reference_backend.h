#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/host/sampler.h"
#include "base/thread_pool.h"

namespace graft {

// The reference backend, which defines every op: it dequantizes and computes in float32 with plain
// loops. It quantizes nothing, except a KV cache whose layout asks for 8 bits.
std::unique_ptr<Backend> make_reference_backend(ThreadPool& pool);

LogitsMath reference_logits_math();

}  // namespace graft
