#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backend/cuda/open.h"
#include "graft/engine.h"

// Chooses the device that runs a model. Whether a model fits a GPU is known only after loading it,
// so the choice has two levels: start_on_best_device() wraps the whole startup and can retry it on
// the CPU, and within that startup each process calls open_device().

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

// An OptionError that means "the GPU cannot be used", and why. is_gpu_refusal() still recognizes it
// after it has been sent between ranks.
OptionError gpu_refusal(const std::string& reason);
bool is_gpu_refusal(const OptionError& error);

// Call inside a catch block. Rethrows, converting the CUDA backend's errors to a gpu_refusal(). A
// rank must convert them, because their types are lost when sent to another process.
[[noreturn]] void rethrow_with_gpu_refusals();
// Like rethrow_with_gpu_refusals(), for work that only a GPU needs: every exception except a
// graft::Error becomes a gpu_refusal().
[[noreturn]] void rethrow_as_gpu_refusal();

struct GpuInUse {
  cuda::Gpu gpu;
  int num_gpus = 0;     // visible to this process
  DeviceMemory memory;  // before any weight was loaded
  std::size_t budget_bytes = 0;
};

struct ChosenDevice {
  std::unique_ptr<Backend> backend;  // null for the CPU
  std::optional<GpuInUse> gpu;
  DeviceLog log;
};

// Takes options that start_on_best_device() gave, and the rank's index among the ranks on its
// machine. "auto" gives the CPU where there is no GPU at all. Throws a gpu_refusal().
ChosenDevice open_device(const EngineOptions& options, int local_rank = 0, int num_local_ranks = 1);

}  // namespace graft
