#include "backend/cuda/device.h"

#include <fmt/format.h>

#include <array>
#include <limits>

#include "backend/cuda/fatbins.h"
#include "base/text.h"

namespace graft::cuda {
namespace {

int attribute_of(CUdevice device, CUdevice_attribute attribute) {
  int value = 0;
  check(driver().cuDeviceGetAttribute(&value, attribute, device), "describing itself");
  return value;
}

Gpu describe_gpu(CUdevice device, int index) {
  std::array<char, 256> name{};
  check(driver().cuDeviceGetName(name.data(), name.size(), device), "describing itself");
  return {index,
          name.data(),
          10 * attribute_of(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
              attribute_of(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
          attribute_of(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
          attribute_of(device, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
          driver().version};
}

}  // namespace

Device::Device(int index) {
  CUdevice device = 0;
  check(driver().cuDeviceGet(&device, index), "starting");
  gpu_ = describe_gpu(device, index);
  if (gpu_.architecture < 80) {
    throw DeviceError(fmt::format(
        "The {} has compute capability {}.{}, but graft's kernels need 8.0 (Ampere) or later. Use "
        "a newer GPU, or --device cpu.",
        gpu_.name, gpu_.architecture / 10, gpu_.architecture % 10));
  }
  if (attribute_of(device, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED) == 0) {
    throw DeviceError(fmt::format(
        "The {} has no memory pools, which graft needs. On a virtual GPU, enable unified memory.",
        gpu_.name));
  }
  CUcontext context = nullptr;
  check(driver().cuDevicePrimaryCtxRetain(&context, device), "starting");
  context_.reset(context, [device](CUcontext) { driver().cuDevicePrimaryCtxRelease(device); });
  try {
    open();
  } catch (...) {
    close();
    throw;
  }
}

void Device::open() {
  const Current current(*this);
  CUmemPoolProps properties{};
  properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, gpu_.index};
  check(driver().cuMemPoolCreate(&pool_, &properties), "making a memory pool");
  // Only trim_pool() returns freed memory to the driver, so the startup reservation is kept.
  cuuint64_t threshold = std::numeric_limits<cuuint64_t>::max();
  check(driver().cuMemPoolSetAttribute(pool_, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold),
        "making a memory pool");
  for (CUstream* stream : {&compute_stream_, &upload_stream_, &capture_stream_}) {
    check(driver().cuStreamCreate(stream, CU_STREAM_NON_BLOCKING), "making a stream");
  }
  for (const Fatbin& fatbin : embedded_fatbins()) {
    if (!fatbin.name.ends_with("_sm90a") || gpu_.architecture == 90) load_kernels(fatbin.image);
  }
}

void Device::load_kernels(const void* fatbin) {
  const Current current(*this);
  CUmodule module = nullptr;
  check(driver().cuModuleLoadData(&module, fatbin), "loading graft's kernels");
  modules_.push_back(module);
}

// Errors are ignored, since a GPU that has failed fails these calls too.
void Device::close() {
  const Current current(*this);
  for (CUstream stream : {compute_stream_, upload_stream_, capture_stream_}) {
    if (stream == nullptr) continue;
    driver().cuStreamSynchronize(stream);
    driver().cuStreamDestroy(stream);
  }
  for (CUmodule module : modules_) driver().cuModuleUnload(module);
  if (pool_ != nullptr) driver().cuMemPoolDestroy(pool_);
}

DeviceMemory Device::memory() const {
  const Current current(*this);
  DeviceMemory memory;
  check(driver().cuMemGetInfo(&memory.free_bytes, &memory.total_bytes), "counting its memory");
  const auto pool_bytes = [&](CUmemPool_attribute attribute) {
    cuuint64_t bytes = 0;
    check(driver().cuMemPoolGetAttribute(pool_, attribute, &bytes), "counting its memory");
    return bytes;
  };
  const cuuint64_t used_bytes = pool_bytes(CU_MEMPOOL_ATTR_USED_MEM_CURRENT);
  memory.free_bytes += pool_bytes(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT) - used_bytes;
  return memory;
}

// A synchronization releases what the pool holds beyond its threshold.
void Device::trim_pool() {
  const Current current(*this);
  check(driver().cuStreamSynchronize(compute_stream_), "freeing memory");
  for (cuuint64_t threshold : {cuuint64_t{0}, std::numeric_limits<cuuint64_t>::max()}) {
    check(driver().cuMemPoolSetAttribute(pool_, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold),
          "freeing memory");
    check(driver().cuStreamSynchronize(compute_stream_), "freeing memory");
  }
}

CUfunction Device::find_kernel(const std::string& name) const {
  const Current current(*this);
  for (CUmodule module : modules_) {
    CUfunction function = nullptr;
    const CUresult result = driver().cuModuleGetFunction(&function, module, name.c_str());
    if (result == CUDA_ERROR_NOT_FOUND) continue;
    check(result, "loading a kernel");
    return function;
  }
  throw DeviceError(fmt::format("graft has no kernel '{}' for the {}.", name, gpu_.name));
}

DeviceBuffer Device::allocate_on(CUstream stream, std::size_t size_bytes) {
  if (size_bytes == 0) return {};
  CUdeviceptr address = 0;
  const CUresult result = driver().cuMemAllocFromPoolAsync(&address, size_bytes, pool_, stream);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    const DeviceMemory left = memory();
    throw OutOfDeviceMemory(
        fmt::format("{} more was needed, but the {} has {} free of {}", format_bytes(size_bytes),
                    gpu_.name, format_bytes(left.free_bytes), format_bytes(left.total_bytes)));
  }
  check(result, "allocating memory");
  const auto drop = [self = shared_from_this()](std::byte* memory) {
    self->free(address_of(memory));
  };
  return {{reinterpret_cast<std::byte*>(address), drop}, size_bytes};
}

DeviceBuffer Device::allocate(std::size_t size_bytes) {
  const Current current(*this);
  return allocate_on(compute_stream_, size_bytes);
}

DeviceBuffer Device::upload_bytes(std::span<const std::byte> bytes) {
  if (bytes.empty()) return {};
  const Current current(*this);
  DeviceBuffer buffer = allocate_on(upload_stream_, bytes.size());
  check(driver().cuMemcpyHtoDAsync(address_of(buffer.as()), bytes.data(), bytes.size(),
                                   upload_stream_),
        "taking weights");
  check(driver().cuStreamSynchronize(upload_stream_), "taking weights");
  return buffer;
}

DeviceBuffer Device::allocate_zeros(std::size_t size_bytes) {
  if (size_bytes == 0) return {};
  const Current current(*this);
  DeviceBuffer buffer = allocate_on(upload_stream_, size_bytes);
  check(driver().cuMemsetD8Async(address_of(buffer.as()), 0, size_bytes, upload_stream_),
        "clearing memory");
  check(driver().cuStreamSynchronize(upload_stream_), "clearing memory");
  return buffer;
}

void Device::free(CUdeviceptr address) {
  const std::lock_guard lock(mutex_);
  if (holds_frees_) return held_frees_.push_back(address);
  const Current current(*this);
  driver().cuMemFreeAsync(address, compute_stream_);
}

void Device::hold_frees() {
  const std::lock_guard lock(mutex_);
  holds_frees_ = true;
}

void Device::release_frees() {
  const std::lock_guard lock(mutex_);
  const Current current(*this);
  for (const CUdeviceptr address : held_frees_) driver().cuMemFreeAsync(address, compute_stream_);
  held_frees_.clear();
  holds_frees_ = false;
}

}  // namespace graft::cuda
