#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "backend/backend.h"

// The only interface between the CUDA backend and the rest of graft. It exists in builds without
// nvcc too.

namespace graft::cuda {

// There is no GPU that graft can use, or the one in use has failed. The message has the remedy.
class DeviceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A std::bad_alloc whose message gives the requested and free sizes.
class OutOfDeviceMemory : public std::bad_alloc {
 public:
  explicit OutOfDeviceMemory(const std::string& message) : message_(message) {}
  [[nodiscard]] const char* what() const noexcept override { return message_.what(); }

 private:
  std::runtime_error message_;
};

struct Gpu {
  int index = 0;  // among those that CUDA_VISIBLE_DEVICES leaves
  std::string name;
  int architecture = 0;  // such as 90
  int num_multiprocessors = 0;
  int max_shared_bytes = 0;  // for one block
  int driver_version = 0;    // such as 12090
};

struct OpenOptions {
  int index = 0;            // modulo the number of GPUs, so a process may pass its rank
  bool is_float32 = false;  // plain kernels and a float32 cache
  bool uses_graphs = true;
  std::chrono::seconds time_limit{120};  // for the driver to start and the self-test to end
};

struct Opened {
  std::unique_ptr<Backend> backend;
  Gpu gpu;
  int num_gpus = 0;
  std::vector<std::string> warnings;  // lines for a log
};

// Thrown by open_gpu if this build has no kernels, or the machine has no NVIDIA driver or no GPU.
class NoDevice : public DeviceError {
 public:
  using DeviceError::DeviceError;
};

// Makes a backend on a GPU, with the fastest kernels that pass the self-test there. Throws
// DeviceError if none do in time, or the GPU or its driver is too old.
Opened open_gpu(const OpenOptions& options);

}  // namespace graft::cuda
