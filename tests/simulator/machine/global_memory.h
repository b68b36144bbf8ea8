// The memory of all simulated devices.
//
// Each allocation lies in the middle of its own 256 GiB address window. So an address identifies
// its allocation without a search, an out-of-bounds index cannot hit another allocation, and a
// freed address stays invalid. The addresses are non-canonical on x86-64, so host code that
// dereferences one faults.
#pragma once

#include <cstddef>
#include <cstdint>

namespace graft::sim {

struct Allocation {
  uint64_t address = 0;
  uint64_t size_bytes = 0;
  uint8_t* data = nullptr;  // Null once it is freed.
  int device = 0;
  uint32_t* writers = nullptr;  // For GlobalRaces: the last span to write each byte, or null.
};

// Returns the address of new memory, in which every byte is 0xFF: a NaN in every float format.
uint64_t allocate_global(size_t size_bytes, int device);
void free_global(uint64_t address);

// The allocation in whose window `address` lies. Its `data` is null if there is none.
const Allocation& allocation_near(uint64_t address);

// Allocates the `writers` array of the allocation at `address`, zeroed.
void track_writers(uint64_t address);
// Drops the `writers` of all allocations of a device.
void forget_writers(int device);

// The host's view of a range. Throws a Fault unless a live allocation of `device` contains it.
uint8_t* global_bytes(uint64_t address, size_t size_bytes, int device, int lane = -1);

}  // namespace graft::sim
