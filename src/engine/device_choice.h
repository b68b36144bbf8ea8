#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backend/cuda/open.h"
#include "graft/engine.h"

namespace graft {

struct GpuInUse {
  cuda::Gpu gpu;
  int num_gpus = 0;     // that the process sees
  DeviceMemory memory;  // before any weight was loaded
};

struct ChosenDevice {
  std::unique_ptr<Backend> backend;  // null for the CPU
  std::optional<GpuInUse> gpu;
  std::vector<std::string> notes;  // lines for a log, which say what was chosen and why
  std::vector<std::string> warnings;
};

// Says that a GPU which has opened cannot serve after all. Unless GRAFT_DEVICE forces the GPU, an
// Engine then starts again on the CPU, with `reason` as a warning. It survives the trip between
// ranks.
inline OptionError gpu_refusal(const std::string& reason) {
  return {Fault::kOther, "device", reason};
}

}  // namespace graft
