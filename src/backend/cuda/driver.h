#pragma once

#include <cuda.h>

// The calls of NVIDIA's driver that graft makes. All of them are in CUDA 12.0.
// clang-format off
#define GRAFT_DRIVER_CALLS(X) \
  X(cuInit) X(cuDriverGetVersion) X(cuGetErrorName) X(cuGetErrorString) \
  X(cuDeviceGetCount) X(cuDeviceGet) X(cuDeviceGetName) X(cuDeviceGetAttribute) \
  X(cuDevicePrimaryCtxRetain) X(cuDevicePrimaryCtxRelease) X(cuCtxPushCurrent) X(cuCtxPopCurrent) \
  X(cuMemPoolCreate) X(cuMemPoolDestroy) X(cuMemPoolSetAttribute) X(cuMemPoolGetAttribute) \
  X(cuMemGetInfo) X(cuMemAllocFromPoolAsync) X(cuMemFreeAsync) X(cuMemHostAlloc) X(cuMemFreeHost) \
  X(cuMemcpyHtoDAsync) X(cuMemcpyDtoHAsync) X(cuMemsetD8Async) \
  X(cuStreamCreate) X(cuStreamDestroy) X(cuStreamSynchronize) \
  X(cuEventCreate) X(cuEventRecord) X(cuEventSynchronize) X(cuEventDestroy) \
  X(cuModuleLoadData) X(cuModuleUnload) X(cuModuleGetFunction) X(cuFuncSetAttribute) \
  X(cuFuncGetAttribute) X(cuTensorMapEncodeTiled) X(cuLaunchKernelEx) \
  X(cuStreamBeginCapture) X(cuStreamEndCapture) X(cuGraphInstantiateWithFlags) \
  X(cuGraphLaunch) X(cuGraphExecDestroy) X(cuGraphDestroy)
// clang-format on

namespace graft::cuda {

struct Driver {
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define GRAFT_DECLARE(name) decltype(&::name) name = nullptr;
  GRAFT_DRIVER_CALLS(GRAFT_DECLARE)
#undef GRAFT_DECLARE
  int version = 0;  // such as 12090
};

// Loads and starts libcuda.so.1 on first use. Throws NoDevice, or DeviceError if it is too old.
const Driver& driver();

// Throws DeviceError unless `result` is success. `action` follows "while", as in "loading kernels".
void check(CUresult result, const char* action);

// At least 1. Throws as driver() does.
int count_gpus();

inline CUdeviceptr address_of(const void* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}

}  // namespace graft::cuda
