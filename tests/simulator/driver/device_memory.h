#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

namespace graft::sim {

struct Pool {
  uint64_t used_bytes = 0;
  uint64_t reserved_bytes = 0;
  uint64_t release_threshold = 0;
};

// Tracks one device's allocations and pools, and its context's pinned host memory.
class DeviceMemory {
 public:
  explicit DeviceMemory(int device) : device_(device) {}
  DeviceMemory(const DeviceMemory&) = delete;
  DeviceMemory& operator=(const DeviceMemory&) = delete;
  ~DeviceMemory();

  // `pool` may be null. Throws if the device is full.
  uint64_t allocate(size_t size_bytes, const void* pool);
  // A stream-ordered free has two phases. begin_free(), at submission, makes the bytes available to
  // new allocations. The address stays valid until the stream executes end_free().
  void begin_free(uint64_t address);
  void end_free(uint64_t address);
  size_t free_bytes();

  Pool* create_pool();
  void destroy_pool(const void* pool);
  Pool read_pool(const void* pool);
  void set_release_threshold(const void* pool, uint64_t size_bytes);
  // Releases pool memory beyond each pool's release threshold, as every synchronization does.
  void trim_pools();

  void* allocate_pinned(size_t size_bytes);
  void free_pinned(void* pointer);
  // Whether a range begins in pinned memory. Throws if it begins there but overruns the allocation.
  bool is_pinned(const void* pointer, size_t size_bytes);

  // The number of stream operations that have, or may have, written to pinned memory.
  std::atomic<uint64_t> num_host_writes = 0;

 private:
  struct Lease {
    size_t size_bytes;
    std::shared_ptr<Pool> pool;
    bool is_being_freed = false;
  };

  const std::shared_ptr<Pool>& find_pool(const void* pool) const;
  size_t taken_bytes() const;

  const int device_;
  std::mutex mutex_;
  std::map<uint64_t, Lease> leases_;
  std::map<const void*, std::shared_ptr<Pool>> pools_;
  std::map<uintptr_t, std::vector<uint8_t>> pinned_;  // By the address of the first byte.
  size_t unpooled_bytes_ = 0;
  uint64_t num_allocations_ = 0;
};

}  // namespace graft::sim
