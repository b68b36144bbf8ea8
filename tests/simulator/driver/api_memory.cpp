// The driver API for memory and copies.
#include <cstring>

#include "driver/context.h"
#include "driver/device_memory.h"
#include "driver/statistics.h"
#include "machine/global_memory.h"
#include "settings.h"

using namespace graft::sim;

namespace {

// The device's side of a copy. It is checked when the copy is submitted, and again when it runs.
class DeviceRange {
 public:
  DeviceRange(const Context& context, CUdeviceptr address, size_t size_bytes)
      : address_(address), size_bytes_(size_bytes), device_(context.device) {
    try {
      bytes();
    } catch (const Fault& fault) {
      throw Fault(CUDA_ERROR_INVALID_VALUE, concat("in a copy, ", fault.what()));
    }
  }

  uint8_t* bytes() const { return global_bytes(address_, size_bytes_, device_); }

 private:
  uint64_t address_;
  size_t size_bytes_;
  int device_;
};

void wait_on_host(Stream& stream) {
  count(Counter::kHostSyncs);
  stream.finish();
}

// Pageable memory is copied aside at once, as the real driver does. Pinned memory is read when the
// copy runs, so the host must leave it alone until then.
void upload(Context& context, CUdeviceptr address, const void* host, size_t size_bytes,
            Stream& stream) {
  if (size_bytes == 0) return;
  const DeviceRange range(context, address, size_bytes);
  DeviceMemory& memory = *context.memory;
  const bool pinned = memory.is_pinned(host, size_bytes);
  const auto* first = static_cast<const uint8_t*>(host);
  count(Counter::kUploads);
  count(Counter::kUploadedBytes, size_bytes);
  stream.submit([=, &memory, submitted = std::vector(first, first + size_bytes),
                 num_host_writes = memory.num_host_writes.load()] {
    if (pinned && num_host_writes == memory.num_host_writes &&
        std::memcmp(host, submitted.data(), size_bytes) != 0) {
      throw Fault(CUDA_ERROR_LAUNCH_FAILED,
                  "the host changed pinned memory before the upload from it had been awaited");
    }
    std::memcpy(range.bytes(), pinned ? host : submitted.data(), size_bytes);
  });
}

// As with the real driver, a copy to pageable memory returns only when it is done.
void download(Context& context, void* host, CUdeviceptr address, size_t size_bytes, Stream& stream,
              bool waits) {
  if (size_bytes == 0) return;
  const DeviceRange range(context, address, size_bytes);
  DeviceMemory& memory = *context.memory;
  const bool pinned = memory.is_pinned(host, size_bytes);
  count(Counter::kDownloads);
  count(Counter::kDownloadedBytes, size_bytes);
  stream.submit([=, &memory] {
    std::memcpy(host, range.bytes(), size_bytes);
    if (pinned) ++memory.num_host_writes;
  });
  if (waits || !pinned) wait_on_host(stream);
}

CUdeviceptr allocate(Context& context, size_t size_bytes, CUmemoryPool pool) {
  count(Counter::kAllocations);
  return context.memory->allocate(size_bytes, pool);
}

}  // namespace

CUresult cuMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  return call_in_context([&](Context& context) {
    *free_bytes = context.memory->free_bytes();
    *total_bytes = settings().memory_bytes;
  });
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t size_bytes) {
  return call_in_context([&](Context& context) {
    require(size_bytes > 0, "cuMemAlloc of no bytes");
    *address = allocate(context, size_bytes, nullptr);
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return call_in_context([&](Context& context) {
    context.memory->begin_free(address);
    count(Counter::kHostSyncs);
    context.synchronize();
    context.memory->end_free(address);
  });
}

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* properties) {
  return call_in_context([&](Context& context) {
    require(properties->allocType == CU_MEM_ALLOCATION_TYPE_PINNED &&
                properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
                properties->location.id == context.device,
            "a pool must be of pinned memory on the current device");
    *pool = reinterpret_cast<CUmemoryPool>(context.memory->create_pool());
  });
}

CUresult cuMemPoolDestroy(CUmemoryPool pool) {
  return call_in_context([&](Context& context) { context.memory->destroy_pool(pool); });
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void* value) {
  return call_in_context([&](Context& context) {
    require(attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, "this attribute is not simulated");
    context.memory->set_release_threshold(pool, *static_cast<const cuuint64_t*>(value));
  });
}

CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void* value) {
  return call_in_context([&](Context& context) {
    const Pool state = context.memory->read_pool(pool);
    cuuint64_t& result = *static_cast<cuuint64_t*>(value);
    if (attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) {
      result = state.release_threshold;
    } else if (attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT) {
      result = state.reserved_bytes;
    } else {
      require(attribute == CU_MEMPOOL_ATTR_USED_MEM_CURRENT, "this attribute is not simulated");
      result = state.used_bytes;
    }
  });
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* address, size_t size_bytes, CUmemoryPool pool,
                                 CUstream stream) {
  return call_in_context([&](Context& context) {
    context.stream(stream);
    require(pool != nullptr, "the pool is null");
    *address = size_bytes == 0 ? 0 : allocate(context, size_bytes, pool);
  });
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  return call_in_context([&](Context& context) {
    const auto queue = context.stream(stream);
    if (address == 0) return;
    context.memory->begin_free(address);
    queue->submit([&context, address] { context.memory->end_free(address); });
  });
}

CUresult cuMemHostAlloc(void** pointer, size_t size_bytes, unsigned) {
  return call_in_context([&](Context& context) {
    count(Counter::kHostAllocations);
    *pointer = context.memory->allocate_pinned(size_bytes);
  });
}

CUresult cuMemFreeHost(void* pointer) {
  return call_in_context([&](Context& context) {
    count(Counter::kHostSyncs);
    context.synchronize();
    context.memory->free_pinned(pointer);
  });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size_bytes, CUstream stream) {
  return call_in_context(
      [&](Context& context) { upload(context, to, from, size_bytes, *context.stream(stream)); });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size_bytes, CUstream stream) {
  return call_in_context([&](Context& context) {
    download(context, to, from, size_bytes, *context.stream(stream), false);
  });
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t size_bytes) {
  return call_in_context([&](Context& context) {
    upload(context, to, from, size_bytes, *context.default_stream);
    wait_on_host(*context.default_stream);
  });
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t size_bytes) {
  return call_in_context([&](Context& context) {
    download(context, to, from, size_bytes, *context.default_stream, true);
  });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size_bytes, CUstream stream) {
  return call_in_context([&](Context& context) {
    if (size_bytes == 0) return;
    const DeviceRange target(context, to, size_bytes);
    const DeviceRange source(context, from, size_bytes);
    require(to + size_bytes <= from || from + size_bytes <= to, "the ranges of a copy overlap");
    context.stream(stream)->submit(
        [=] { std::memcpy(target.bytes(), source.bytes(), size_bytes); });
  });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size_bytes, CUstream stream) {
  return call_in_context([&](Context& context) {
    if (size_bytes == 0) return;
    const DeviceRange range(context, to, size_bytes);
    count(Counter::kMemsets);
    context.stream(stream)->submit([=] { std::memset(range.bytes(), value, size_bytes); });
  });
}
