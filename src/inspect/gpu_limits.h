#pragma once

#include "backend/backend.h"
#include "graft/inspect.h"

namespace graft {

// Times ops to fill in read_bytes and gpu_multiply_adds. It takes up to about 1 GiB of the device.
void measure_gpu_limits(Backend& backend, std::size_t budget_bytes, MachineLimits& limits);

}  // namespace graft
