// Translates a warp's addresses to host addresses, checking bounds and alignment.
#pragma once

#include <cstdint>

#include "machine/warp.h"

namespace graft::sim {

// What cvta adds to an address in `space` to make it generic.
constexpr uint64_t generic_window(Space space) {
  return space == Space::kGeneric || space == Space::kGlobal ? 0
                                                             : static_cast<uint64_t>(space) << 56;
}

// A strong load is volatile, relaxed or acquiring. A non-coherent one is ld.global.nc.
enum class Access : uint8_t { kLoad, kStrongLoad, kNonCoherentLoad, kStore, kAtomic };

// The host address that each lane accesses. Only the entries of active lanes are valid.
struct Places {
  uint8_t* bytes[kWarpSize];
  LaneMask shared = 0;     // The lanes whose bytes are in shared memory.
  LaneMask contested = 0;  // The lanes whose store races with another to global memory.
};

// Each locate_* checks an access of `size_bytes`, a power of two, by the active lanes, and adds it
// to the profile. The checks for races in shared memory are left to the caller.

// For the address in an instruction's first source, in any space.
void locate(Warp& warp, const Instruction& instruction, LaneMask active, uint32_t size_bytes,
            Access access, Places& places);

// For an address that is known to be shared. Returns the shared addresses.
Row locate_shared(Warp& warp, const Instruction& instruction, LaneMask active, uint32_t size_bytes);

// For global addresses. If `used_bytes` is not null, each lane touches only that many bytes.
// Returns the contested lanes.
LaneMask locate_global(Warp& warp, const Instruction& instruction, LaneMask active,
                       const uint64_t* bases, int64_t offset, uint32_t size_bytes, Access access,
                       uint8_t** bytes, const uint32_t* used_bytes = nullptr);

// Throws a Fault unless the bytes at `offset` in a space of `space_bytes` are in it and aligned.
void check_access(const char* space, uint64_t offset, uint32_t size_bytes, uint64_t space_bytes,
                  int lane);

}  // namespace graft::sim
