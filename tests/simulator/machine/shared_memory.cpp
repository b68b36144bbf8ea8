#include "machine/shared_memory.h"

#include <span>

#include "fault.h"
#include "machine/program.h"

namespace graft::sim {

void SharedMemory::reset(uint32_t size_bytes, bool check_races) {
  note_warp_barrier();
  size_bytes_ = size_bytes;
  check_races_ = check_races && size_bytes > 0;
  data_.assign(kSharedBase + size_bytes, 0xFF);
  shadow_.assign(check_races_ ? round_up(data_.size(), kChunkBytes) : 0, 0);
  unfenced_chunks_.assign(shadow_.size() / kChunkBytes, 0);
  lane_shadow_.resize(shadow_.size());
}

void SharedMemory::note_atomic(uint32_t address, int size_bytes, int warp, int lane) {
  unfenced_chunks_[address / kChunkBytes] = 1;
  for (int8_t& shadow : std::span(shadow_).subspan(address, size_bytes)) {
    const int owner = shadow & kOwner;
    if (owner != 0 && owner != kAtomics && owner != owner_code(warp)) {
      report(address, size_bytes, warp, lane, true);
    }
    shadow = static_cast<int8_t>((owner == 0 ? kAtomics : owner) | kWritten | kUnfenced);
  }
}

void SharedMemory::note_async_reads(const uint32_t* addresses, int warp) {
  int8_t* const shadows = shadow_.data();
  const int8_t self = owner_code(warp);
  Shadows wrong{};
  for (const uint32_t address : std::span(addresses, 8)) {
    Shadows& shadow = *reinterpret_cast<Shadows*>(shadows + address);
    wrong |= (shadow & kUnfenced) | (((shadow & kWritten) != 0) & ((shadow & kOwner) != self));
    shadow |= ((shadow & kOwner) == 0) & self;
  }
  if (!any<16>(wrong)) return;
  for (const uint32_t address : std::span(addresses, 8)) {
    note_warp_read<16>(address, warp, 0);
    if (!any<16>(load<16>(shadow_, address) & kUnfenced)) continue;
    throw Fault(CUDA_ERROR_LAUNCH_FAILED,
                concat("wgmma reads shared memory at offset ", address - kSharedBase,
                       ", but no fence.proxy.async follows the write to it"));
  }
}

void SharedMemory::note_proxy_fence(int warp) {
  // The fence covers this warp's writes, and those that a barrier has ordered before it.
  if (!check_races_) return;
  const int8_t self = owner_code(warp);
  uint8_t* const flags = unfenced_chunks_.data();
  const size_t num_chunks = unfenced_chunks_.size();
  for (size_t chunk = 0; chunk < num_chunks; ++chunk) {
    if (flags[chunk] == 0) {
      const void* next = std::memchr(flags + chunk, 1, num_chunks - chunk);
      if (next == nullptr) return;
      chunk = static_cast<const uint8_t*>(next) - flags;
    }
    Shadows left{};
    auto* first = reinterpret_cast<Shadows*>(&shadow_[chunk * kChunkBytes]);
    for (Shadows& shadow : std::span(first, kChunkBytes / sizeof(Shadows))) {
      const Shadows concurrent = ((shadow & kWritten) != 0) & ((shadow & kOwner) != self);
      shadow &= concurrent | ~kUnfenced;
      left |= shadow;
    }
    flags[chunk] = any<16>(left & kUnfenced) ? 1 : 0;
  }
}

void SharedMemory::note_warp_barrier() {
  if (lane_writes_end_ == 0) return;
  std::memset(&lane_shadow_[lane_writes_start_], 0, lane_writes_end_ - lane_writes_start_);
  lane_writes_start_ = ~0U;
  lane_writes_end_ = 0;
}

void SharedMemory::note_barrier() {
  for (int8_t& shadow : std::span(shadow_)) {
    shadow = static_cast<int8_t>((shadow & kOwner) == kInFlight ? shadow : shadow & kUnfenced);
  }
}

void SharedMemory::note_barrier(uint32_t warps) {
  // This forgets the members' accesses altogether, so it can miss a race with an outsider.
  const uint64_t owners = uint64_t{warps} << 1 | uint64_t{1} << kAtomics;
  for (int8_t& shadow : std::span(shadow_)) {
    if ((owners >> (shadow & kOwner) & 1) != 0) shadow &= kUnfenced;
  }
}

bool SharedMemory::repeats_a_write(uint32_t address, int size_bytes, const void* value) const {
  for (const int8_t shadow : std::span(shadow_).subspan(address, size_bytes)) {
    if ((shadow & kWritten) == 0 || (shadow & kOwner) >= kAtomics) return false;
  }
  return std::memcmp(&data_[address], value, size_bytes) == 0;
}

void SharedMemory::report(uint32_t address, int size_bytes, int warp, int lane, bool writes) const {
  std::string cause;
  for (const int8_t shadow : std::span(shadow_).subspan(address, size_bytes)) {
    const int owner = shadow & kOwner;
    const bool written = (shadow & kWritten) != 0;
    if (owner == 0 || owner == owner_code(warp) || !(written || writes)) continue;
    if (owner == kInFlight) {
      cause = "before the cp.async that fills it has been awaited";
    } else if (owner == kAtomics) {
      cause = "in a race with an atomic operation: no barrier lies between them";
    } else {
      cause = concat("in a race with a ", written ? "write" : "read", " by warp ", owner - 1,
                     ": no barrier lies between them");
    }
    break;
  }
  throw Fault(CUDA_ERROR_LAUNCH_FAILED,
              concat("warp ", warp, writes ? " writes" : " reads", " shared memory at offset ",
                     address - kSharedBase, " ", cause),
              lane);
}

void SharedMemory::report_other_lane(uint32_t address, int lane) {
  throw Fault(CUDA_ERROR_LAUNCH_FAILED,
              concat("it reads shared memory at offset ", address - kSharedBase,
                     " that another lane of the warp wrote: no __syncwarp() lies between them"),
              lane);
}

}  // namespace graft::sim
