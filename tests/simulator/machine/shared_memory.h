#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

namespace graft::sim {

// Shared addresses start here, since the cards reserve the first KiB.
inline constexpr uint32_t kSharedBase = 1024;

// A block's shared memory, and the checks on who touches it when.
//
// Each byte has a shadow byte that records its owner: the warp that wrote it since the last
// barrier, or else the first warp that read it. One owner is enough, because a warp runs from one
// barrier to the next without interruption. A second shadow records which lane of the running warp
// wrote the byte since the last __syncwarp(), and a read by any other lane is a race. Callers check
// bounds, and call the note_* functions only if checks_races().
class SharedMemory {
 public:
  // Fills the memory with NaNs for a new block.
  void reset(uint32_t size_bytes, bool check_races);

  uint32_t size_bytes() const { return size_bytes_; }
  bool checks_races() const { return check_races_; }
  uint8_t* at(uint32_t address) { return data_.data() + address; }

  template <int kBytes>
  void note_read(uint32_t address, int warp, int lane) {
    note_warp_read<kBytes>(address, warp, lane);
    if (address >= lane_writes_end_) return;
    const Shadows writers = load<kBytes>(lane_shadow_, address);
    if (any<kBytes>((writers > 0) & (writers != owner_code(lane))))
      report_other_lane(address, lane);
  }

  // Call this before the bytes change. Two warps may write the same `value`.
  template <int kBytes>
  void note_write(uint32_t address, const void* value, int warp, int lane) {
    if (is_held_by_another<kBytes>(address, warp)) [[unlikely]] {
      if (!repeats_a_write(address, kBytes, value)) report(address, kBytes, warp, lane, true);
    }
    std::memset(&shadow_[address], owner_code(warp) | kWritten | kUnfenced, kBytes);
    unfenced_chunks_[address / kChunkBytes] = 1;
    note_lane_write<kBytes>(address, lane);
  }

  // From the start of a cp.async until it has been awaited, nothing may touch its bytes.
  template <int kBytes>
  void note_copy_started(uint32_t address, int warp, int lane) {
    if (is_held_by_another<kBytes>(address, warp)) report(address, kBytes, warp, lane, true);
    std::memset(&shadow_[address], kInFlight | kWritten, kBytes);
  }

  template <int kBytes>
  void note_copy_landed(uint32_t address, int warp, int lane, bool needs_fence) {
    unfenced_chunks_[address / kChunkBytes] = 1;
    note_lane_write<kBytes>(address, lane);
    std::memset(&shadow_[address], owner_code(warp) | kWritten | (needs_fence ? kUnfenced : 0),
                kBytes);
  }

  // The same for a bulk copy. Earlier reads are not checked: a copy that starts too soon shows when
  // a slower warp reads the bytes in flight.
  void note_bulk_copy(uint32_t address, uint32_t size_bytes, bool is_in_flight) {
    std::memset(&shadow_[address], is_in_flight ? kInFlight | kWritten : 0, size_bytes);
  }

  void note_atomic(uint32_t address, int size_bytes, int warp, int lane);

  // A read of 8 rows of 16 bytes by wgmma, which sees writes only after a fence.proxy.async.
  void note_async_reads(const uint32_t* addresses, int warp);

  void note_proxy_fence(int warp);

  // A __syncwarp(), or the end of the running warp's turn.
  void note_warp_barrier();
  // A barrier of the whole block, or of the warps in a mask.
  void note_barrier();
  void note_barrier(uint32_t warps);

 private:
  using Shadows = int8_t __attribute__((vector_size(16)));

  static constexpr uint32_t kChunkBytes = 128;
  static constexpr int8_t kOwner = 0x3F;  // 0 for nobody, a warp's code, kAtomics or kInFlight.
  static constexpr int8_t kAtomics = 0x3E;
  static constexpr int8_t kInFlight = 0x3F;
  static constexpr int8_t kWritten = 0x40;
  static constexpr int8_t kUnfenced = -0x80;

  static int8_t owner_code(int index) { return static_cast<int8_t>(index + 1); }

  // Reads exactly kBytes, since a wider load would defeat store-to-load forwarding.
  template <int kBytes>
  static Shadows load(const std::vector<int8_t>& from, uint32_t address) {
    using Halves = uint64_t __attribute__((vector_size(16)));
    uint64_t halves[2] = {};
    std::memcpy(halves, &from[address], kBytes);
    return reinterpret_cast<Shadows>(Halves{halves[0], halves[1]});
  }

  template <int kBytes>
  static void store(std::vector<int8_t>& to, uint32_t address, Shadows shadows) {
    std::memcpy(&to[address], &shadows, kBytes);
  }

  template <int kBytes>
  static bool any(Shadows flags) {
    uint64_t halves[2] = {};
    std::memcpy(halves, &flags, kBytes);
    return (halves[0] | halves[1]) != 0;
  }

  template <int kBytes>
  void note_warp_read(uint32_t address, int warp, int lane) {
    const auto shadow = load<kBytes>(shadow_, address);
    const int8_t owner = owner_code(warp);
    if (any<kBytes>(((shadow & kWritten) != 0) & ((shadow & kOwner) != owner))) [[unlikely]] {
      report(address, kBytes, warp, lane, false);
    }
    store<kBytes>(shadow_, address, shadow | (((shadow & kOwner) == 0) & owner));
  }

  // Lanes that write the same byte are assumed to write the same value, so any lane may read it.
  template <int kBytes>
  void note_lane_write(uint32_t address, int lane) {
    const Shadows writers = load<kBytes>(lane_shadow_, address);
    const Shadows is_shared = (writers != 0) & (writers != owner_code(lane));
    store<kBytes>(lane_shadow_, address, is_shared | owner_code(lane));
    lane_writes_start_ = std::min(lane_writes_start_, address);
    lane_writes_end_ = std::max(lane_writes_end_, address + kBytes);
  }

  template <int kBytes>
  bool is_held_by_another(uint32_t address, int warp) const {
    const Shadows owners = load<kBytes>(shadow_, address) & kOwner;
    return any<kBytes>((owners != 0) & (owners != owner_code(warp)));
  }

  bool repeats_a_write(uint32_t address, int size_bytes, const void* value) const;
  [[noreturn]] void report(uint32_t address, int size_bytes, int warp, int lane, bool writes) const;
  [[noreturn]] static void report_other_lane(uint32_t address, int lane);

  std::vector<uint8_t> data_;  // data_ and both shadows are indexed by address.
  std::vector<int8_t> shadow_;
  std::vector<int8_t> lane_shadow_;   // 0 for nobody, a lane's code, or -1 for several.
  uint32_t lane_writes_start_ = ~0U;  // lane_shadow_ is zero outside [start, end).
  uint32_t lane_writes_end_ = 0;
  std::vector<uint8_t> unfenced_chunks_;  // 1 if the chunk may have bytes marked kUnfenced.
  uint32_t size_bytes_ = 0;
  bool check_races_ = false;
};

}  // namespace graft::sim
