// What all calls of the driver share: contexts, handles and the reporting of faults.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <vector>

#include "driver/stream.h"
#include "fault.h"
#include "machine/global_races.h"

namespace graft::sim {

// The objects of one kind that the caller holds handles to. A handle is the object's address.
template <typename T>
class Handles {
 public:
  template <typename Handle>
  void add(Handle* handle, std::shared_ptr<T> object) {
    const std::lock_guard lock(mutex_);
    *handle = reinterpret_cast<Handle>(object.get());
    objects_[*handle] = std::move(object);
  }

  std::shared_ptr<T> find(const void* handle) {
    const std::lock_guard lock(mutex_);
    const auto found = objects_.find(handle);
    if (found == objects_.end()) {
      throw Fault(CUDA_ERROR_INVALID_HANDLE,
                  "the handle has been destroyed, or is not one of the current context's");
    }
    return found->second;
  }

  std::shared_ptr<T> remove(const void* handle) {
    auto object = find(handle);
    const std::lock_guard lock(mutex_);
    objects_.erase(handle);
    return object;
  }

  std::vector<std::shared_ptr<T>> all() {
    const std::lock_guard lock(mutex_);
    std::vector<std::shared_ptr<T>> objects;
    objects.reserve(objects_.size());
    for (const auto& [handle, object] : objects_) objects.push_back(object);
    return objects;
  }

 private:
  std::mutex mutex_;
  std::map<const void*, std::shared_ptr<T>> objects_;
};

struct Event;
class DeviceMemory;
class Kernel;
class Module;

// The primary context of a device. It lives from its first retain to its last release.
struct Context {
  explicit Context(int device_index);

  // A null handle names the default stream.
  std::shared_ptr<Stream> stream(CUstream handle);
  void synchronize();

  // After a fault on the device, every call in the context returns its code.
  void fail(const Fault& fault);
  void check_health() const;

  const int device;
  std::atomic<CUresult> sticky_error = CUDA_SUCCESS;
  const std::shared_ptr<DeviceMemory> memory;

  std::mutex kernel_mutex;  // Kernels run one at a time. Also guards the three members below.
  GlobalRaces global_races;
  std::mt19937_64 random;
  uint64_t num_kernels_run = 0;

  const std::shared_ptr<Stream> default_stream;
  Handles<Stream> streams;
  Handles<Event> events;
  Handles<Module> modules;
  Handles<Kernel> kernels;
  Handles<Graph> graphs;
  Handles<Graph> executable_graphs;
};

// Reads the settings, unless a context is alive.
void initialize();
// Throws unless the driver has been initialized and has this device.
void check_device(int device);

CUcontext retain_context(int device);
void release_context(int device);

// The calling thread's stack of current contexts.
std::vector<CUcontext>& context_stack();
std::shared_ptr<Context> find_context(CUcontext handle);

// Runs the body of a driver call. A Fault becomes the result, and its message goes to stderr.
CUresult call(const std::function<void()>& body);
// The same for a call that needs a current context without a sticky error.
CUresult call_in_context(const std::function<void(Context&)>& body);

// Throws CUDA_ERROR_INVALID_VALUE with an explanation, which the real driver would not give.
template <typename... Parts>
void require(bool condition, const Parts&... explanation) {
  if (!condition) throw Fault(CUDA_ERROR_INVALID_VALUE, concat(explanation...));
}

}  // namespace graft::sim
