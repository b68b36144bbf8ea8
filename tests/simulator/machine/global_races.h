#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace graft::sim {

// Detects races in global memory: accesses to bytes that another warp has written in the same
// launch, with no synchronization between the two. The simulator runs blocks one after another, so
// such a kernel would otherwise appear to work.
//
// Within a block, a barrier orders the two accesses. Between blocks, the writer needs a
// __threadfence() after its write, and the reader's block needs an atomic operation or a volatile
// load before its read.
//
// A launch is divided into spans, in each of which one warp runs without a barrier or a fence.
// Every byte records the number of the span that last wrote it. Span numbers only grow, so those of
// earlier launches need no clearing. Reads are not recorded, so a write that races with an earlier
// read is found only when the random schedule runs the write first.
//
// A launch that overlaps earlier ones is held to kernels/overlap.cuh's rules as well. All launches
// since the last ordinary one count as still running until a warp has waited for them.
class GlobalRaces {
 public:
  void begin_launch(int device, bool overlaps);
  void begin_block();
  void begin_span(int warp);
  void note_barrier() { first_since_barrier_ = spans_.size(); }
  void note_fence();
  void note_acquire() { has_acquired_ = true; }

  // The launch has written nothing outside [written_start(), written_end()).
  uint64_t written_start() const { return written_start_; }
  uint64_t written_end() const { return written_end_; }

  // These take a range that lies within an allocation. `non_coherent` is for ld.global.nc.
  void check_read(uint64_t address, uint32_t size_bytes, bool non_coherent, int lane) const;
  // For a read by a warp that has not waited for earlier launches, or by ld.global.nc.
  void check_early_read(uint64_t address, uint32_t size_bytes, int lane) const;
  // Returns whether the write races with another, which is harmless if both write the same value.
  bool note_write(uint64_t address, uint32_t size_bytes);

 private:
  struct Span {
    int warp;
    bool fenced;
  };

  bool is_ordered_before_now(size_t span) const;

  std::vector<Span> spans_;  // Of this launch. The last is running.
  uint32_t first_number_ = 1;
  uint32_t first_overlapped_number_ = 1;
  size_t first_of_block_ = 0;
  size_t first_since_barrier_ = 0;
  bool has_acquired_ = false;
  uint64_t written_start_ = 0;
  uint64_t written_end_ = 0;
};

}  // namespace graft::sim
