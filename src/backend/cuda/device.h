#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "backend/cuda/driver.h"
#include "backend/cuda/open.h"

namespace graft::cuda {

// Memory on a GPU. It may be destroyed on any thread at any time, and is then freed in stream
// order, after all queued launches. It keeps its Device alive.
class DeviceBuffer {
 public:
  DeviceBuffer() = default;
  DeviceBuffer(std::shared_ptr<std::byte> memory, std::size_t size_bytes)
      : memory_(std::move(memory)), size_bytes_(size_bytes) {}

  // Aligned to 256 bytes, or null if it is empty.
  template <class T = std::byte>
  [[nodiscard]] T* as() const {
    return reinterpret_cast<T*>(memory_.get());
  }
  [[nodiscard]] std::size_t size_bytes() const { return size_bytes_; }
  [[nodiscard]] const std::shared_ptr<std::byte>& shared() const { return memory_; }

 private:
  std::shared_ptr<std::byte> memory_;
  std::size_t size_bytes_ = 0;
};

// One GPU: its context, kernels, memory and streams. Any thread may use it. A failed allocation
// throws OutOfDeviceMemory, and every other failure throws DeviceError.
class Device : public std::enable_shared_from_this<Device> {
 public:
  // A scope guard that makes the GPU's context current on this thread, as driver calls require.
  class Current {
   public:
    explicit Current(const Device& device) { driver().cuCtxPushCurrent(device.context_.get()); }
    Current(const Current&) = delete;
    Current& operator=(const Current&) = delete;
    ~Current() {
      CUcontext context = nullptr;
      driver().cuCtxPopCurrent(&context);
    }
  };

  // Make it with std::make_shared. Throws DeviceError if the GPU is too old.
  explicit Device(int index);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device() { close(); }

  [[nodiscard]] const Gpu& gpu() const { return gpu_; }
  [[nodiscard]] DeviceMemory memory() const;
  // Waits for the submitted launches, and returns the pool's unused memory to the driver.
  void trim_pool();

  // These use a separate upload stream, and return once the memory is ready for any launch.
  template <class T>
  DeviceBuffer upload(const std::vector<T>& values) {
    return upload_bytes(std::as_bytes(std::span(values)));
  }
  DeviceBuffer upload_bytes(std::span<const std::byte> bytes);
  DeviceBuffer allocate_zeros(std::size_t size_bytes);
  // Allocates uninitialized memory in stream order, for launches queued from now on. Does not wait.
  DeviceBuffer allocate(std::size_t size_bytes);

  // Adds the kernels of a fatbin to graft's own. No other thread may use the Device meanwhile.
  void load_kernels(const void* fatbin);

  // The rest is for Stream.
  [[nodiscard]] CUstream compute_stream() const { return compute_stream_; }
  // Not the compute stream, since a capture would take in the frees that other threads queue there.
  [[nodiscard]] CUstream capture_stream() const { return capture_stream_; }
  [[nodiscard]] CUfunction find_kernel(const std::string& name) const;
  // Frees are deferred from hold_frees() until release_frees(), because launches that Stream has
  // collected but not yet submitted may still use the memory.
  void hold_frees();
  void release_frees();

 private:
  DeviceBuffer allocate_on(CUstream stream, std::size_t size_bytes);
  void free(CUdeviceptr address);
  void open();
  void close();

  Gpu gpu_;
  std::shared_ptr<CUctx_st> context_;
  CUmemoryPool pool_ = nullptr;
  CUstream compute_stream_ = nullptr;
  CUstream upload_stream_ = nullptr;
  CUstream capture_stream_ = nullptr;
  std::vector<CUmodule> modules_;

  std::mutex mutex_;  // guards holds_frees_ and held_frees_
  bool holds_frees_ = false;
  std::vector<CUdeviceptr> held_frees_;
};

}  // namespace graft::cuda
