#pragma once

#include <cstdint>
#include <vector>

#include "machine/program.h"

namespace graft::sim {

// Calls of the driver. A synchronous copy counts as a host sync too.
enum class Counter : uint8_t {
  kHostSyncs,
  kUploads,
  kUploadedBytes,
  kDownloads,
  kDownloadedBytes,
  kMemsets,
  kAllocations,
  kHostAllocations,
  kLaunches,
  kGraphsBuilt,
  kGraphLaunches,
  kGraphKernels,
};

void count(Counter counter, uint64_t amount = 1);

bool is_profiling();

// Adds one launch to its kernel's profile. `counts` has an element for each instruction.
void record_profile(const Program& program, const std::vector<Counts>& counts);

}  // namespace graft::sim
