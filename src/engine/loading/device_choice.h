#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backend/cuda/open.h"
#include "graft/engine.h"

// Which device runs a model. Whether a GPU holds one is known only once it has been loaded, so the
// choice has two levels: start_on_best_device() wraps a whole start, within which each process
// calls open_device().

namespace graft {

// Lines for a log, which say what was chosen and why.
struct DeviceLog {
  std::vector<std::string> notes;
  std::vector<std::string> warnings;

  void add_to(EngineInfo& info) const;
};

using Start = std::function<void(const EngineOptions&)>;

// Calls `start` with options whose device is "cpu", "auto", "cuda" or "cuda:N", with GRAFT_DEVICE
// applied. If that throws a gpu_refusal() or an error of the CUDA backend, calls it again for the
// CPU, unless GRAFT_DEVICE forbids it. Throws OptionError, or what `start` throws.
DeviceLog start_on_best_device(const EngineOptions& options, const Start& start);

// Says that the GPU cannot serve, and why. It survives the trip between ranks.
OptionError gpu_refusal(const std::string& reason);
bool is_gpu_refusal(const OptionError& error);

// Within a catch block: rethrows, with the CUDA backend's errors as a gpu_refusal(), as a rank
// must.
[[noreturn]] void rethrow_with_gpu_refusals();
// The same after work that only a GPU needs, where any failure but graft's own errors is a refusal.
[[noreturn]] void rethrow_as_gpu_refusal();

struct GpuInUse {
  cuda::Gpu gpu;
  int num_gpus = 0;     // that the process sees
  DeviceMemory memory;  // before any weight was loaded
  std::size_t budget_bytes = 0;
};

struct ChosenDevice {
  std::unique_ptr<Backend> backend;  // null for the CPU
  std::optional<GpuInUse> gpu;
  DeviceLog log;
};

// Takes options that start_on_best_device() gave, and a rank's place among those of its machine.
// "auto" gives the CPU where there is no GPU at all. Throws a gpu_refusal().
ChosenDevice open_device(const EngineOptions& options, int local_rank = 0, int num_local_ranks = 1);

}  // namespace graft
