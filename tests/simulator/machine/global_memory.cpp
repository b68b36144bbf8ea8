#include "machine/global_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <vector>

#include "fault.h"

namespace graft::sim {
namespace {

constexpr uint64_t kFirstWindow = uint64_t{1} << 62;
constexpr int kWindowBits = 38;
constexpr uint64_t kNumWindows = 1 << 20;
// The driver promises an alignment of 256 bytes, so allocations get no more than that.
constexpr uint64_t kOffsetInWindow = (uint64_t{1} << (kWindowBits - 2)) + 256;
constexpr size_t kLeastMappedBytes = 1 << 20;
constexpr size_t kPatternBytes = 4 << 20;

// The last entry stands for every address outside the windows. Untouched pages cost nothing.
Allocation windows[kNumWindows + 1];
uint64_t next_window = 0;
std::mutex windows_mutex;

uint64_t window_of(uint64_t address) {
  return std::min((address - kFirstWindow) >> kWindowBits, kNumWindows);
}

[[noreturn]] void host_is_full() {
  throw Fault(CUDA_ERROR_OUT_OF_MEMORY, "the host has no room for the simulated device's memory");
}

int make_pattern_file() {
  const int file = memfd_create("graft-simulator", MFD_CLOEXEC);
  const std::vector<uint8_t> pattern(kPatternBytes, 0xFF);
  if (file < 0 || write(file, pattern.data(), kPatternBytes) != ssize_t{kPatternBytes}) {
    host_is_full();
  }
  return file;
}

// Large ranges are private mappings of one file of 0xFF, so pages cost nothing until written.
uint8_t* poisoned_bytes(size_t size_bytes) {
  if (size_bytes < kLeastMappedBytes) {
    void* data = std::malloc(size_bytes);
    if (data == nullptr) host_is_full();
    return static_cast<uint8_t*>(std::memset(data, 0xFF, size_bytes));
  }
  static const int pattern_file = make_pattern_file();
  constexpr int kFlags = MAP_PRIVATE | MAP_NORESERVE;
  void* range = mmap(nullptr, size_bytes, PROT_NONE, kFlags | MAP_ANONYMOUS, -1, 0);
  if (range == MAP_FAILED) host_is_full();
  auto* data = static_cast<uint8_t*>(range);
  for (size_t at = 0; at < size_bytes; at += kPatternBytes) {
    if (mmap(data + at, std::min(kPatternBytes, size_bytes - at), PROT_READ | PROT_WRITE,
             kFlags | MAP_FIXED, pattern_file, 0) == MAP_FAILED) {
      munmap(range, size_bytes);
      host_is_full();
    }
  }
  return data;
}

void drop_writers(Allocation& allocation) {
  if (allocation.writers != nullptr)
    munmap(allocation.writers, allocation.size_bytes * sizeof(uint32_t));
  allocation.writers = nullptr;
}

}  // namespace

uint64_t allocate_global(size_t size_bytes, int device) {
  const std::lock_guard lock(windows_mutex);
  for (uint64_t tries = 0; tries < kNumWindows; ++tries) {
    const uint64_t window = next_window++ % kNumWindows;
    if (windows[window].data != nullptr) continue;
    const uint64_t address = kFirstWindow + (window << kWindowBits) + kOffsetInWindow;
    windows[window] = {address, size_bytes, poisoned_bytes(size_bytes), device};
    return address;
  }
  host_is_full();
}

void free_global(uint64_t address) {
  const std::lock_guard lock(windows_mutex);
  Allocation& allocation = windows[window_of(address)];
  if (allocation.data == nullptr) return;
  if (allocation.size_bytes < kLeastMappedBytes) {
    std::free(allocation.data);
  } else {
    munmap(allocation.data, allocation.size_bytes);
  }
  allocation.data = nullptr;
  drop_writers(allocation);
}

void track_writers(uint64_t address) {
  const std::lock_guard lock(windows_mutex);
  Allocation& allocation = windows[window_of(address)];
  void* zeros = mmap(nullptr, allocation.size_bytes * sizeof(uint32_t), PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_NORESERVE | MAP_ANONYMOUS, -1, 0);
  if (zeros == MAP_FAILED) host_is_full();
  allocation.writers = static_cast<uint32_t*>(zeros);
}

void forget_writers(int device) {
  const std::lock_guard lock(windows_mutex);
  for (Allocation& allocation : windows) {
    if (allocation.writers != nullptr && allocation.device == device) drop_writers(allocation);
  }
}

const Allocation& allocation_near(uint64_t address) { return windows[window_of(address)]; }

uint8_t* global_bytes(uint64_t address, size_t size_bytes, int device, int lane) {
  const Allocation& allocation = allocation_near(address);
  const uint64_t offset = address - allocation.address;
  std::string cause;
  if (allocation.address == 0) {
    cause = "is not in device memory";
  } else if (allocation.data == nullptr) {
    cause = "is in memory that has been freed";
  } else if (allocation.device != device) {
    cause = concat("is in the memory of device ", allocation.device);
  } else if (offset > allocation.size_bytes || size_bytes > allocation.size_bytes - offset) {
    cause = concat("is out of bounds: at offset ", static_cast<int64_t>(offset),
                   " of an allocation of ", allocation.size_bytes, " bytes");
  } else {
    return allocation.data + offset;
  }
  throw Fault(CUDA_ERROR_ILLEGAL_ADDRESS,
              concat("the global access of ", size_bytes, " bytes at ", Hex{address}, " ", cause),
              lane);
}

}  // namespace graft::sim
