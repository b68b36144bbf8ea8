#pragma once

#include <string>

#include "checkpoint/ledger.h"

namespace graft {

// 32 hex digits that identify a checkpoint by its tensors. Rebased adapters store the value, so it
// must never change for a given folder. It therefore hashes names as they are stored and, if the
// folder has model.safetensors, only that file.
std::string fingerprint_of(const Ledger& ledger);

}  // namespace graft
