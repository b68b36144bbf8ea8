#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

namespace graft::sim {

// Shared addresses start here, since the cards reserve the first KiB.
inline constexpr uint32_t kSharedBase = 1024;

// A block's shared memory, and the checks on who touches it when.
//
// Each byte has a shadow, which holds the warp that wrote it since the last barrier, or else the
// first that read it. One owner is enough, because a warp runs from one barrier to the next without
// interruption. Callers check bounds, and call the note_* functions only if checks_races().
class SharedMemory {
 public:
  // Fills the memory with NaNs for a new block.
  void reset(uint32_t size_bytes, bool check_races);

  uint32_t size_bytes() const { return size_bytes_; }
  bool checks_races() const { return check_races_; }
  uint8_t* at(uint32_t address) { return data_.data() + address; }

  template <int kBytes>
  void note_read(uint32_t address, int warp, int lane) {
    const auto shadow = load<kBytes>(address);
    const int8_t owner = owner_code(warp);
    if (any<kBytes>(((shadow & kWritten) != 0) & ((shadow & kOwner) != owner))) [[unlikely]] {
      report(address, kBytes, warp, lane, false);
    }
    store<kBytes>(address, shadow | (((shadow & kOwner) == 0) & owner));
  }

  // Call this before the bytes change. Two warps may write the same `value`.
  template <int kBytes>
  void note_write(uint32_t address, const void* value, int warp, int lane) {
    if (is_held_by_another<kBytes>(address, warp)) [[unlikely]] {
      if (!repeats_a_write(address, kBytes, value)) report(address, kBytes, warp, lane, true);
    }
    std::memset(&shadow_[address], owner_code(warp) | kWritten | kUnfenced, kBytes);
  }

  // From the start of a cp.async until it has been awaited, nothing may touch its bytes.
  template <int kBytes>
  void note_copy_started(uint32_t address, int warp, int lane) {
    if (is_held_by_another<kBytes>(address, warp)) report(address, kBytes, warp, lane, true);
    std::memset(&shadow_[address], kInFlight | kWritten, kBytes);
  }

  template <int kBytes>
  void note_copy_landed(uint32_t address, int warp, bool needs_fence) {
    std::memset(&shadow_[address], owner_code(warp) | kWritten | (needs_fence ? kUnfenced : 0),
                kBytes);
  }

  void note_atomic(uint32_t address, int size_bytes, int warp, int lane);

  // A read of 16 bytes by wgmma, which sees other writes only after a fence.proxy.async.
  void note_async_read(uint32_t address, int warp) {
    note_read<16>(address, warp, 0);
    if (any<16>(load<16>(address) & kUnfenced)) report_missing_fence(address);
  }

  void note_proxy_fence(int warp);

  // A barrier of the whole block, or of the warps in a mask.
  void note_barrier();
  void note_barrier(uint32_t warps);

 private:
  using Shadows = int8_t __attribute__((vector_size(16)));

  static constexpr int8_t kOwner = 0x3F;  // 0 for nobody, a warp's code, or one of the next two.
  static constexpr int8_t kAtomics = 0x3E;
  static constexpr int8_t kInFlight = 0x3F;
  static constexpr int8_t kWritten = 0x40;
  static constexpr int8_t kUnfenced = -0x80;

  static int8_t owner_code(int warp) { return static_cast<int8_t>(warp + 1); }

  // Reads exactly kBytes, since a wider load would wait for the narrow stores before it.
  template <int kBytes>
  Shadows load(uint32_t address) const {
    using Halves = uint64_t __attribute__((vector_size(16)));
    uint64_t halves[2] = {};
    std::memcpy(halves, &shadow_[address], kBytes);
    return reinterpret_cast<Shadows>(Halves{halves[0], halves[1]});
  }

  template <int kBytes>
  void store(uint32_t address, Shadows shadows) {
    std::memcpy(&shadow_[address], &shadows, kBytes);
  }

  template <int kBytes>
  static bool any(Shadows flags) {
    uint64_t halves[2] = {};
    std::memcpy(halves, &flags, kBytes);
    return (halves[0] | halves[1]) != 0;
  }

  template <int kBytes>
  bool is_held_by_another(uint32_t address, int warp) const {
    const Shadows owners = load<kBytes>(address) & kOwner;
    return any<kBytes>((owners != 0) & (owners != owner_code(warp)));
  }

  bool repeats_a_write(uint32_t address, int size_bytes, const void* value) const;
  [[noreturn]] void report(uint32_t address, int size_bytes, int warp, int lane, bool writes) const;
  [[noreturn]] static void report_missing_fence(uint32_t address);

  std::vector<uint8_t> data_;  // Both are indexed by address.
  std::vector<int8_t> shadow_;
  uint32_t size_bytes_ = 0;
  bool check_races_ = false;
};

}  // namespace graft::sim
