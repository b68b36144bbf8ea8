#pragma once

#include <string>

#include "backend/activation.h"
#include "checkpoint/config.h"

namespace graft {

// Reads one of transformers' names for an activation. Throws CheckpointError.
Activation read_activation(const Config& config, const char* key, const std::string& fallback);

}  // namespace graft
