// The driver API for errors, devices and contexts.
#include <cstdio>

#include "driver/context.h"
#include "driver/statistics.h"
#include "settings.h"

using namespace graft::sim;

namespace {

struct ErrorText {
  CUresult code;
  const char* name;
  const char* description;
};

#define GRAFT_ERROR(code, description) \
  { code, #code, description }
constexpr ErrorText kErrors[] = {
    GRAFT_ERROR(CUDA_SUCCESS, "no error"),
    GRAFT_ERROR(CUDA_ERROR_INVALID_VALUE, "invalid argument"),
    GRAFT_ERROR(CUDA_ERROR_OUT_OF_MEMORY, "out of memory"),
    GRAFT_ERROR(CUDA_ERROR_NOT_INITIALIZED, "initialization error"),
    GRAFT_ERROR(CUDA_ERROR_NO_DEVICE, "no CUDA-capable device is detected"),
    GRAFT_ERROR(CUDA_ERROR_INVALID_DEVICE, "invalid device ordinal"),
    GRAFT_ERROR(CUDA_ERROR_INVALID_IMAGE, "device kernel image is invalid"),
    GRAFT_ERROR(CUDA_ERROR_INVALID_CONTEXT, "invalid device context"),
    GRAFT_ERROR(CUDA_ERROR_NO_BINARY_FOR_GPU,
                "no kernel image is available for execution on the device"),
    GRAFT_ERROR(CUDA_ERROR_INVALID_PTX, "a PTX JIT compilation failed"),
    GRAFT_ERROR(CUDA_ERROR_UNSUPPORTED_PTX_VERSION,
                "the provided PTX was compiled with an unsupported toolchain"),
    GRAFT_ERROR(CUDA_ERROR_INVALID_HANDLE, "invalid resource handle"),
    GRAFT_ERROR(CUDA_ERROR_NOT_FOUND, "named symbol not found"),
    GRAFT_ERROR(CUDA_ERROR_NOT_READY, "device not ready"),
    GRAFT_ERROR(CUDA_ERROR_ILLEGAL_ADDRESS, "an illegal memory access was encountered"),
    GRAFT_ERROR(CUDA_ERROR_LAUNCH_TIMEOUT, "the launch timed out and was terminated"),
    GRAFT_ERROR(CUDA_ERROR_CONTEXT_IS_DESTROYED, "context is destroyed"),
    GRAFT_ERROR(CUDA_ERROR_ASSERT, "device-side assert triggered"),
    GRAFT_ERROR(CUDA_ERROR_ILLEGAL_INSTRUCTION, "an illegal instruction was encountered"),
    GRAFT_ERROR(CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned address"),
    GRAFT_ERROR(CUDA_ERROR_INVALID_ADDRESS_SPACE, "operation not supported on this address space"),
    GRAFT_ERROR(CUDA_ERROR_LAUNCH_FAILED, "unspecified launch failure"),
};
#undef GRAFT_ERROR

CUresult describe_error(CUresult code, const char* ErrorText::*field, const char** text) {
  *text = nullptr;
  for (const ErrorText& error : kErrors) {
    if (error.code == code) *text = error.*field;
  }
  return *text != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

int device_attribute(CUdevice_attribute attribute) {
  const Card& card = settings().card;
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return card.architecture / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return card.architecture % 10;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return card.num_multiprocessors;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return card.max_shared_kib << 10;
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
      return 1;
    default:
      throw Fault(CUDA_ERROR_INVALID_VALUE,
                  concat("device attribute ", attribute, " is not simulated"));
  }
}

}  // namespace

CUresult cuGetErrorName(CUresult error, const char** text) {
  return describe_error(error, &ErrorText::name, text);
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  return describe_error(error, &ErrorText::description, text);
}

CUresult cuInit(unsigned) { return call(initialize); }

// This is the one call that works before cuInit.
CUresult cuDriverGetVersion(int* version) {
  return call([&] { *version = Settings::from_environment().driver_version; });
}

CUresult cuDeviceGetCount(int* num_devices) {
  return call([&] {
    check_device(0);
    *num_devices = settings().num_devices;
  });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return call([&] {
    check_device(ordinal);
    *device = ordinal;
  });
}

CUresult cuDeviceGetName(char* name, int size_bytes, CUdevice device) {
  return call([&] {
    check_device(device);
    std::snprintf(name, size_bytes, "%s", settings().card.name);
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return call([&] {
    check_device(device);
    *value = device_attribute(attribute);
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return call([&] { *context = retain_context(device); });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return call([&] { release_context(device); });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return call([&] {
    find_context(context);
    context_stack().push_back(context);
  });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return call([&] {
    if (context_stack().empty()) throw Fault(CUDA_ERROR_INVALID_CONTEXT, "no context to pop");
    if (context != nullptr) *context = context_stack().back();
    context_stack().pop_back();
  });
}

// There is no profiler to start, and not every toolkit has the header that declares this.
extern "C" [[gnu::visibility("default")]] CUresult cuProfilerStart() {
  return call_in_context([](Context& /*context*/) {});
}

CUresult cuCtxSynchronize() {
  return call_in_context([](Context& context) {
    count(Counter::kHostSyncs);
    context.synchronize();
  });
}
