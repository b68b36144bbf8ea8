#include "driver/device_memory.h"

#include <algorithm>

#include "driver/context.h"
#include "machine/global_memory.h"
#include "machine/program.h"
#include "settings.h"

namespace graft::sim {
namespace {

// An allocation takes a multiple of the first, and a pool reserves a multiple of the second.
constexpr size_t kGranuleBytes = 512;
constexpr size_t kPageBytes = 2 << 20;

}  // namespace

DeviceMemory::~DeviceMemory() {
  for (const auto& [address, lease] : leases_) free_global(address);
}

size_t DeviceMemory::taken_bytes() const {
  size_t total = unpooled_bytes_;
  for (const auto& [handle, pool] : pools_) total += pool->reserved_bytes;
  return total;
}

size_t DeviceMemory::free_bytes() {
  const std::lock_guard lock(mutex_);
  return settings().memory_bytes - taken_bytes();
}

uint64_t DeviceMemory::allocate(size_t size_bytes, const void* pool) {
  const std::lock_guard lock(mutex_);
  const Lease lease{round_up(size_bytes, kGranuleBytes),
                    pool != nullptr ? find_pool(pool) : nullptr};
  size_t growth = lease.size_bytes;
  if (lease.pool) {
    const uint64_t needed = round_up(lease.pool->used_bytes + lease.size_bytes, kPageBytes);
    growth = needed - std::min(needed, lease.pool->reserved_bytes);
  }
  const size_t capacity = settings().memory_bytes;
  if (++num_allocations_ == settings().failing_allocation || size_bytes > capacity ||
      growth > capacity - taken_bytes()) {
    throw Fault(CUDA_ERROR_OUT_OF_MEMORY, "");
  }
  const uint64_t address = allocate_global(size_bytes, device_);
  leases_[address] = lease;
  (lease.pool ? lease.pool->reserved_bytes : unpooled_bytes_) += growth;
  if (lease.pool) lease.pool->used_bytes += lease.size_bytes;
  return address;
}

void DeviceMemory::begin_free(uint64_t address) {
  const std::lock_guard lock(mutex_);
  const auto found = leases_.find(address);
  require(found != leases_.end() && !found->second.is_being_freed, "cannot free ", Hex{address},
          ": it is not the start of a live allocation");
  Lease& lease = found->second;
  lease.is_being_freed = true;
  (lease.pool ? lease.pool->used_bytes : unpooled_bytes_) -= lease.size_bytes;
}

void DeviceMemory::end_free(uint64_t address) {
  const std::lock_guard lock(mutex_);
  leases_.erase(address);
  free_global(address);
}

const std::shared_ptr<Pool>& DeviceMemory::find_pool(const void* pool) const {
  const auto found = pools_.find(pool);
  require(found != pools_.end(), "the memory pool is not one of the current context's");
  return found->second;
}

Pool* DeviceMemory::create_pool() {
  const std::lock_guard lock(mutex_);
  const auto pool = std::make_shared<Pool>();
  pools_[pool.get()] = pool;
  return pool.get();
}

// Allocations outlive their pool, and then count as unpooled.
void DeviceMemory::destroy_pool(const void* pool) {
  const std::lock_guard lock(mutex_);
  unpooled_bytes_ += find_pool(pool)->used_bytes;
  for (auto& [address, lease] : leases_) {
    if (lease.pool.get() == pool) lease.pool.reset();
  }
  pools_.erase(pool);
}

Pool DeviceMemory::read_pool(const void* pool) {
  const std::lock_guard lock(mutex_);
  return *find_pool(pool);
}

void DeviceMemory::set_release_threshold(const void* pool, uint64_t size_bytes) {
  const std::lock_guard lock(mutex_);
  find_pool(pool)->release_threshold = size_bytes;
}

void DeviceMemory::trim_pools() {
  const std::lock_guard lock(mutex_);
  for (const auto& [handle, pool] : pools_) {
    if (pool->reserved_bytes <= pool->release_threshold) continue;
    pool->reserved_bytes =
        round_up(std::max(pool->used_bytes, pool->release_threshold), kPageBytes);
  }
}

void* DeviceMemory::allocate_pinned(size_t size_bytes) {
  // Pinned memory starts on a page. The bytes before that page do no harm.
  constexpr size_t kHostPageBytes = 4096;
  std::vector<uint8_t> bytes(size_bytes + kHostPageBytes, 0xFF);
  const auto first = reinterpret_cast<uintptr_t>(bytes.data());
  const uintptr_t start = round_up(first, kHostPageBytes);
  bytes.resize(start - first + size_bytes);
  const std::lock_guard lock(mutex_);
  pinned_[start] = std::move(bytes);
  return reinterpret_cast<void*>(start);
}

void DeviceMemory::free_pinned(void* pointer) {
  const std::lock_guard lock(mutex_);
  require(pinned_.erase(reinterpret_cast<uintptr_t>(pointer)) == 1,
          "the pointer does not come from cuMemHostAlloc");
}

bool DeviceMemory::is_pinned(const void* pointer, size_t size_bytes) {
  const std::lock_guard lock(mutex_);
  const auto start = reinterpret_cast<uintptr_t>(pointer);
  const auto after = pinned_.upper_bound(start);
  if (after == pinned_.begin()) return false;
  const std::vector<uint8_t>& bytes = std::prev(after)->second;
  const uintptr_t end = reinterpret_cast<uintptr_t>(bytes.data()) + bytes.size();
  require(start >= end || size_bytes <= end - start, "the copy runs past the end of pinned memory");
  return start < end;
}

}  // namespace graft::sim
