#include "backend/cuda/driver.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <string>

#include "backend/cuda/open.h"

namespace graft::cuda {
namespace {

constexpr const char* kNoGpu =
    "NVIDIA's driver finds no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES.";

std::string describe(const Driver& calls, CUresult result) {
  const char* name = nullptr;
  const char* meaning = nullptr;
  calls.cuGetErrorName(result, &name);
  calls.cuGetErrorString(result, &meaning);
  if (name == nullptr || meaning == nullptr) {
    return fmt::format("error {}", static_cast<int>(result));
  }
  return fmt::format("{} ({})", name, meaning);
}

template <class Function>
void find_call(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  if (function != nullptr) return;
  throw DeviceError(fmt::format("NVIDIA's driver lacks {}. Update the driver.", name));
}

// Kernels run on any driver of their toolkit's major version.
void require_version(int version) {
  constexpr int kMajor = CUDA_VERSION / 1000;
  if (version / 1000 >= kMajor) return;
  throw DeviceError(fmt::format(
      "NVIDIA's driver supports CUDA {}.{}, but graft's kernels were built with CUDA {}. Update "
      "the driver to {} or later{}.",
      version / 1000, version % 1000 / 10, kMajor, kMajor == 12 ? 525 : 580,
      version / 1000 == 12 ? ", or install graft again with nvcc 12 on the PATH" : ""));
}

Driver load() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    throw NoDevice(fmt::format(
        "NVIDIA's driver does not load ({}). Install it, or give the container a GPU.", dlerror()));
  }
  Driver calls;
  find_call(library, "cuDriverGetVersion", calls.cuDriverGetVersion);
  if (calls.cuDriverGetVersion(&calls.version) != CUDA_SUCCESS) throw NoDevice(kNoGpu);
  require_version(calls.version);
// cuda.h defines most calls as macros for versioned names. The two macro levels expand the name
// before quoting it.
#define GRAFT_QUOTE(name) #name
#define GRAFT_FIND(name) find_call(library, GRAFT_QUOTE(name), calls.name);
  GRAFT_DRIVER_CALLS(GRAFT_FIND)
#undef GRAFT_FIND
#undef GRAFT_QUOTE
  const CUresult result = calls.cuInit(0);
  if (result == CUDA_ERROR_NO_DEVICE || result == CUDA_ERROR_STUB_LIBRARY) throw NoDevice(kNoGpu);
  if (result != CUDA_SUCCESS) {
    throw DeviceError(fmt::format("NVIDIA's driver does not start: {}. Check nvidia-smi.",
                                  describe(calls, result)));
  }
  return calls;
}

}  // namespace

const Driver& driver() {
  static const Driver kCalls = load();
  return kCalls;
}

void check(CUresult result, const char* action) {
  if (result == CUDA_SUCCESS) return;
  throw DeviceError(
      fmt::format("The GPU failed while {}: {}. Look for Xid errors in the kernel's log, and start "
                  "graft again; --device cpu avoids the GPU.",
                  action, describe(driver(), result)));
}

int count_gpus() {
  int count = 0;
  check(driver().cuDeviceGetCount(&count), "being counted");
  if (count == 0) throw NoDevice(kNoGpu);
  return count;
}

}  // namespace graft::cuda
