#include "driver/context.h"

#include <cstdio>

#include "counters.h"
#include "driver/device_memory.h"
#include "settings.h"

namespace graft::sim {
namespace {

struct Primary {
  std::shared_ptr<Context> context;
  int num_references = 0;
};

struct Driver {
  std::mutex mutex;
  bool initialized = false;
  std::map<int, Primary> primaries;  // By device. An entry's address is its CUcontext.
  std::string last_fault;
};

// Never destroyed, since a program may call the driver from its own static destructors.
Driver& driver() {
  static Driver* const instance = new Driver;
  return *instance;
}

// A Fault without a message is an ordinary answer, such as CUDA_ERROR_NOT_READY.
void announce(const Fault& fault) {
  if (*fault.what() == '\0') return;
  std::fprintf(stderr, "simulated GPU: %s\n", fault.what());
  const std::lock_guard lock(driver().mutex);
  driver().last_fault = fault.what();
}

}  // namespace

Context::Context(int device_index)
    : device(device_index),
      memory(std::make_shared<DeviceMemory>(device_index)),
      random(settings().seed),
      default_stream(std::make_shared<Stream>(*this)) {}

std::shared_ptr<Stream> Context::stream(CUstream handle) {
  return handle == nullptr ? default_stream : streams.find(handle);
}

void Context::synchronize() {
  default_stream->finish();
  for (const auto& each : streams.all()) each->finish();
}

void Context::fail(const Fault& fault) {
  CUresult healthy = CUDA_SUCCESS;
  if (sticky_error.compare_exchange_strong(healthy, fault.code)) announce(fault);
}

void Context::check_health() const {
  if (sticky_error != CUDA_SUCCESS) throw Fault(sticky_error, "");
}

void initialize() {
  const std::lock_guard lock(driver().mutex);
  for (const auto& [device, primary] : driver().primaries) {
    if (primary.context) return;
  }
  driver().last_fault.clear();
  driver().initialized = false;
  settings() = Settings::from_environment();
  if (settings().num_devices == 0) throw Fault(CUDA_ERROR_NO_DEVICE, "");
  driver().initialized = true;
}

void check_device(int device) {
  const std::lock_guard lock(driver().mutex);
  if (!driver().initialized) throw Fault(CUDA_ERROR_NOT_INITIALIZED, "");
  if (device < 0 || device >= settings().num_devices) throw Fault(CUDA_ERROR_INVALID_DEVICE, "");
}

CUcontext retain_context(int device) {
  check_device(device);
  const std::lock_guard lock(driver().mutex);
  Primary& primary = driver().primaries[device];
  if (primary.num_references++ == 0) primary.context = std::make_shared<Context>(device);
  return reinterpret_cast<CUcontext>(&primary);
}

void release_context(int device) {
  check_device(device);
  const std::lock_guard lock(driver().mutex);
  Primary& primary = driver().primaries[device];
  if (primary.num_references == 0) throw Fault(CUDA_ERROR_INVALID_CONTEXT, "released too often");
  if (--primary.num_references == 0) primary.context.reset();
}

std::vector<CUcontext>& context_stack() {
  // The main thread's objects are destroyed before static ones, whose destructors may still call.
  static auto* const stacks = new std::map<const void*, std::vector<CUcontext>>;
  thread_local std::vector<CUcontext>* stack = nullptr;
  if (stack == nullptr) {
    const std::lock_guard lock(driver().mutex);
    stack = &(*stacks)[static_cast<const void*>(&stack)];
    stack->clear();
  }
  return *stack;
}

std::shared_ptr<Context> find_context(CUcontext handle) {
  const std::lock_guard lock(driver().mutex);
  for (const auto& [device, primary] : driver().primaries) {
    if (static_cast<const void*>(&primary) != handle) continue;
    if (!primary.context) throw Fault(CUDA_ERROR_CONTEXT_IS_DESTROYED, "the context was released");
    return primary.context;
  }
  throw Fault(CUDA_ERROR_INVALID_CONTEXT, "the calling thread has no current context");
}

CUresult call(const std::function<void()>& body) {
  try {
    body();
    return CUDA_SUCCESS;
  } catch (const Fault& fault) {
    announce(fault);
    return fault.code;
  }
}

CUresult call_in_context(const std::function<void(Context&)>& body) {
  return call([&] {
    const auto context = find_context(context_stack().empty() ? nullptr : context_stack().back());
    context->check_health();
    body(*context);
    context->check_health();
  });
}

}  // namespace graft::sim

const char* graft_sim_last_fault() {
  const std::lock_guard lock(graft::sim::driver().mutex);
  thread_local std::string text;
  return (text = graft::sim::driver().last_fault).c_str();
}
