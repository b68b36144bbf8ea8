// The memory of all simulated devices.
//
// Each allocation lies in the middle of its own window of 256 GiB. So an address names its
// allocation without a search, no stray index reaches another one, and a freed address stays
// invalid. The addresses are not canonical on x86-64, so the host faults if it follows one.
#pragma once

#include <cstddef>
#include <cstdint>

namespace graft::sim {

struct Allocation {
  uint64_t address = 0;
  uint64_t size_bytes = 0;
  uint8_t* data = nullptr;  // Null once it is freed.
  int device = 0;
  uint32_t* writers = nullptr;  // For GlobalRaces: a number for each byte, once a kernel writes.
};

// Returns the address of new memory, in which every byte is 0xFF: a NaN in every float format.
uint64_t allocate_global(size_t size_bytes, int device);
void free_global(uint64_t address);

// The allocation in whose window `address` lies. Its `data` is null if there is none.
const Allocation& allocation_near(uint64_t address);

// Gives an allocation its `writers`, all zero.
void track_writers(uint64_t address);
// Drops the `writers` of all allocations of a device.
void forget_writers(int device);

// The host's view of a range. Throws a Fault unless a live allocation of `device` contains it.
uint8_t* global_bytes(uint64_t address, size_t size_bytes, int device, int lane = -1);

}  // namespace graft::sim
