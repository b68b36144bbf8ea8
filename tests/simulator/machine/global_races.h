#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace graft::sim {

// Finds uses of global memory that another warp has written in the same launch, with nothing to
// order the two. Blocks run one after another here, so such a kernel would otherwise just work.
//
// Within a block, a barrier orders them. Between blocks, the writer needs a __threadfence() after
// its write, and the reader's block an atomic operation or a volatile load before its read.
//
// A launch is cut into spans, in each of which one warp runs without a barrier or a fence. Every
// byte carries the number of the span that last wrote it. Numbers only grow, so those of earlier
// launches need no clearing. Reads leave no trace: a write that races with an earlier read is found
// when the shuffled order has them the other way round.
class GlobalRaces {
 public:
  void begin_launch(int device);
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
  // Returns whether it races with another write, which is harmless if they write the same value.
  bool note_write(uint64_t address, uint32_t size_bytes);

 private:
  struct Span {
    int warp;
    bool fenced;
  };

  bool is_ordered_before_now(size_t span) const;

  std::vector<Span> spans_;  // Of this launch. The last is running.
  uint32_t first_number_ = 1;
  size_t first_of_block_ = 0;
  size_t first_since_barrier_ = 0;
  bool has_acquired_ = false;
  uint64_t written_start_ = 0;
  uint64_t written_end_ = 0;
};

}  // namespace graft::sim
