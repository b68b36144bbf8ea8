#include "instructions/addressing.h"

#include <algorithm>

#include "fault.h"
#include "instructions/lanewise.h"
#include "machine/global_memory.h"

namespace graft::sim {
namespace {

constexpr uint32_t kNumBanks = 32;
constexpr uint32_t kSectorBytes = 32;

void check_alignment(const char* space, uint64_t address, uint32_t size_bytes, int lane) {
  if (address % size_bytes == 0) return;
  throw Fault(CUDA_ERROR_MISALIGNED_ADDRESS,
              concat("the ", space, " access of ", size_bytes, " bytes at ", Hex{address},
                     " is misaligned"),
              lane);
}

// Shared memory serves 128 bytes a pass, one word from each bank. Wide accesses go by halves or
// quarters of the warp, and lanes that want the same word share it.
void count_bank_conflicts(Counts& counts, const Row& addresses, LaneMask active,
                          uint32_t size_bytes) {
  const int lanes_per_pass = kWarpSize / static_cast<int>(std::max(size_bytes / 4, 1U));
  for (int first = 0; first < kWarpSize; first += lanes_per_pass) {
    uint32_t words[kWarpSize];
    int num_words = 0;
    int num_in_bank[kNumBanks] = {};
    for (int lane = first; lane < first + lanes_per_pass; ++lane) {
      const uint32_t word = addresses.lanes[lane] / 4;
      if (!has_lane(active, lane) || std::count(words, words + num_words, word) > 0) continue;
      words[num_words++] = word;
      ++num_in_bank[word % kNumBanks];
    }
    const int passes = *std::ranges::max_element(num_in_bank);
    counts.shared_passes += passes;
    counts.bank_conflicts += std::max(passes - 1, 0);
  }
}

void count_sectors(Counts& counts, const uint64_t* bases, int64_t offset, LaneMask active,
                   uint32_t size_bytes, Access access) {
  uint64_t addresses[kWarpSize];
  int count = 0;
  for_each_lane(active, [&](int lane) { addresses[count++] = bases[lane] + offset; });
  std::sort(addresses, addresses + count);
  uint64_t num_bytes = 0;
  uint64_t num_sectors = 0;
  for (int i = 0; i < count; ++i) {
    if (i == 0 || addresses[i] != addresses[i - 1]) num_bytes += size_bytes;
    if (i == 0 || addresses[i] / kSectorBytes != addresses[i - 1] / kSectorBytes) ++num_sectors;
  }
  const bool loads = access < Access::kStore;
  (loads ? counts.load_bytes : counts.store_bytes) += num_bytes;
  (loads ? counts.load_sectors : counts.store_sectors) += num_sectors;
  if (loads) counts.excess_sectors += num_sectors - (num_bytes + kSectorBytes - 1) / kSectorBytes;
}

LaneMask check_global_races(GlobalRaces& races, const uint64_t* bases, int64_t offset,
                            LaneMask active, uint32_t size_bytes, const uint32_t* used_bytes,
                            Access access) {
  LaneMask contested = 0;
  if (access == Access::kAtomic || access == Access::kStrongLoad) {
    races.note_acquire();
  } else if (access == Access::kStore) {
    for_each_lane(active, [&](int lane) {
      if (races.note_write(bases[lane] + offset, size_bytes)) contested |= 1U << lane;
    });
  } else if (races.written_end() != 0) {
    const uint64_t start = races.written_start() & -uint64_t{size_bytes};
    const uint64_t length = races.written_end() - start;
    const LaneMask near =
        lanes_where([&](int lane) { return bases[lane] + offset - start < length; });
    for_each_lane(active & near, [&](int lane) {
      races.check_read(bases[lane] + offset, used_bytes != nullptr ? used_bytes[lane] : size_bytes,
                       access == Access::kNonCoherentLoad, lane);
    });
  }
  return contested;
}

void check_overlap(const Warp& warp, const uint64_t* bases, int64_t offset, LaneMask active,
                   uint32_t size_bytes, const uint32_t* used_bytes, Access access) {
  if (!warp.is_early && access != Access::kNonCoherentLoad) return;
  if (access >= Access::kStore) {
    throw Fault(CUDA_ERROR_LAUNCH_FAILED, "it writes global memory before griddepcontrol.wait",
                first_lane(active));
  }
  for_each_lane(active, [&](int lane) {
    warp.block->global_races->check_early_read(
        bases[lane] + offset, used_bytes != nullptr ? used_bytes[lane] : size_bytes, lane);
  });
}

uint64_t address_of_lane(Warp& warp, const Instruction& instruction, int lane) {
  const int base = instruction.num_written;
  if (instruction.wide_address) {
    return warp.operand<uint64_t>(instruction, base)[lane] + instruction.offset;
  }
  return static_cast<uint32_t>(warp.operand(instruction, base)[lane] + instruction.offset);
}

Space space_of(uint64_t generic_address) {
  for (const Space space : {Space::kShared, Space::kLocal, Space::kParam}) {
    if (generic_address >> 56 == generic_window(space) >> 56) return space;
  }
  return Space::kGlobal;
}

// Local memory, parameters, and generic addresses, which may differ in their space between lanes.
void locate_each(Warp& warp, const Instruction& instruction, LaneMask active, uint32_t size_bytes,
                 Access access, Places& places) {
  Block& block = *warp.block;
  const bool is_generic = instruction.space == Space::kGeneric;
  LaneMask global = 0;
  for_each_lane(active, [&](int lane) {
    uint64_t address = address_of_lane(warp, instruction, lane);
    const Space space = is_generic ? space_of(address) : instruction.space;
    if (is_generic) address -= generic_window(space);
    if (space == Space::kLocal) {
      check_access("local", address, size_bytes, block.program->local_bytes, lane);
      places.bytes[lane] = &warp.local[lane * block.program->local_bytes + address];
    } else if (space == Space::kParam) {
      if (access >= Access::kStore) {
        throw Fault(CUDA_ERROR_INVALID_ADDRESS_SPACE, "a kernel's parameters are read-only", lane);
      }
      check_access("parameter", address, size_bytes, block.parameters.size(), lane);
      places.bytes[lane] = &block.parameters[address];
    } else {
      (space == Space::kShared ? places.shared : global) |= 1U << lane;
    }
  });
  if (global != 0) {
    uint8_t* bytes[kWarpSize];
    places.contested = locate_global(warp, instruction, global,
                                     warp.operand<uint64_t>(instruction, instruction.num_written),
                                     instruction.offset, size_bytes, access, bytes);
    blend64(static_cast<void*>(places.bytes), static_cast<const void*>(bytes), global);
  }
}

}  // namespace

void check_access(const char* space, uint64_t offset, uint32_t size_bytes, uint64_t space_bytes,
                  int lane) {
  if (offset > space_bytes || size_bytes > space_bytes - offset) {
    throw Fault(
        CUDA_ERROR_ILLEGAL_ADDRESS,
        concat("the ", space, " access of ", size_bytes, " bytes is out of bounds: at offset ",
               static_cast<int64_t>(offset), " of ", space_bytes, " bytes"),
        lane);
  }
  if ((offset & (size_bytes - 1)) != 0) check_alignment(space, offset, size_bytes, lane);
}

Row locate_shared(Warp& warp, const Instruction& instruction, LaneMask active,
                  uint32_t size_bytes) {
  Row addresses;
  const auto offset = static_cast<uint32_t>(instruction.offset);
  if (instruction.wide_address) {
    const uint64_t* bases = warp.operand<uint64_t>(instruction, instruction.num_written);
    write_lanes(addresses.lanes, kAllLanes,
                [&](int lane) { return static_cast<uint32_t>(bases[lane]) + offset; });
  } else {
    const uint32_t* bases = warp.operand(instruction, instruction.num_written);
    write_lanes(addresses.lanes, kAllLanes, [&](int lane) { return bases[lane] + offset; });
  }
  const uint32_t space_bytes = warp.block->shared.size_bytes();
  const uint32_t limit = space_bytes & -size_bytes;
  const LaneMask wrong = active & lanes_where([&](int lane) {
                           const uint32_t at = addresses.lanes[lane] - kSharedBase;
                           return (at >= limit) | ((at & (size_bytes - 1)) != 0);
                         });
  if (wrong != 0) {
    const int lane = first_lane(wrong);
    check_access("shared", uint64_t{addresses.lanes[lane]} - kSharedBase, size_bytes, space_bytes,
                 lane);
  }
  if (warp.block->profile != nullptr) {
    count_bank_conflicts(warp.block->counts_of(instruction), addresses, active, size_bytes);
  }
  return addresses;
}

LaneMask locate_global(Warp& warp, const Instruction& instruction, LaneMask active,
                       const uint64_t* bases, int64_t offset, uint32_t size_bytes, Access access,
                       uint8_t** bytes, const uint32_t* used_bytes) {
  // Usually all lanes are within the allocation that the first one uses.
  const Allocation& allocation = allocation_near(bases[first_lane(active)] + offset);
  const int device = warp.block->device;
  const bool usable = allocation.data != nullptr && allocation.device == device;
  const uint64_t last = (usable ? allocation.size_bytes : 0) - size_bytes;
  const uint64_t to_offset = offset - allocation.address;
  const auto data = reinterpret_cast<uintptr_t>(allocation.data);
  const uint64_t misfit = uint64_t{1} << 63 | (size_bytes - 1);
  uint64_t wrong = 0;
#pragma GCC ivdep
#pragma GCC unroll 8
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const uint64_t at = bases[lane] + to_offset;
    bytes[lane] = reinterpret_cast<uint8_t*>(data + at);
    wrong |= (at | ((last - at) & uint64_t{1} << 63)) &
             -static_cast<uint64_t>((active & kLaneBits[lane]) != 0);
  }
  if ((wrong & misfit) != 0) {
    for_each_lane(active, [&](int lane) {
      const uint64_t address = bases[lane] + offset;
      bytes[lane] = global_bytes(address, used_bytes != nullptr ? used_bytes[lane] : size_bytes,
                                 device, lane);
      check_alignment("global", address, size_bytes, lane);
    });
  }
  if (warp.block->profile != nullptr) {
    count_sectors(warp.block->counts_of(instruction), bases, offset, active, size_bytes, access);
  }
  GlobalRaces* races = warp.block->global_races;
  if (races != nullptr && warp.block->overlaps) {
    check_overlap(warp, bases, offset, active, size_bytes, used_bytes, access);
  }
  return races == nullptr
             ? 0
             : check_global_races(*races, bases, offset, active, size_bytes, used_bytes, access);
}

void locate(Warp& warp, const Instruction& instruction, LaneMask active, uint32_t size_bytes,
            Access access, Places& places) {
  if (instruction.space == Space::kGlobal) {
    places.contested = locate_global(warp, instruction, active,
                                     warp.operand<uint64_t>(instruction, instruction.num_written),
                                     instruction.offset, size_bytes, access, places.bytes);
    return;
  }
  if (instruction.space == Space::kShared) {
    places.shared = active;
  } else {
    locate_each(warp, instruction, active, size_bytes, access, places);
  }
  if (places.shared == 0) return;
  const Row addresses = locate_shared(warp, instruction, places.shared, size_bytes);
  const auto memory = reinterpret_cast<uintptr_t>(warp.block->shared.at(0));
  write_lanes(reinterpret_cast<uintptr_t*>(places.bytes),
              places.shared == active ? kAllLanes : places.shared,
              [&](int lane) { return memory + addresses.lanes[lane]; });
}

}  // namespace graft::sim
