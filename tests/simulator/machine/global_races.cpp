#include "machine/global_races.h"

#include <algorithm>

#include "fault.h"
#include "machine/global_memory.h"

namespace graft::sim {
namespace {

// Accesses of four bytes or more go four at a time. Their writers are aligned for that.
using Writers = uint32_t __attribute__((vector_size(16)));

// Whether any of the bytes was written by span `first` or a later one.
bool any_since(const uint32_t* writers, uint32_t size_bytes, uint32_t first) {
  Writers latest{};
  uint32_t byte = 0;
  for (; byte + 4 <= size_bytes; byte += 4) {
    const Writers more = *reinterpret_cast<const Writers*>(writers + byte);
    latest = latest > more ? latest : more;
  }
  const uint32_t number = std::max(std::max(latest[0], latest[1]), std::max(latest[2], latest[3]));
#pragma GCC unroll 1
  for (; byte < size_bytes; ++byte) {
    if (writers[byte] >= first) return true;
  }
  return number >= first;
}

}  // namespace

void GlobalRaces::begin_launch(int device, bool overlaps) {
  first_number_ += static_cast<uint32_t>(spans_.size());
  if (first_number_ >= 1U << 31) {
    forget_writers(device);
    first_number_ = first_overlapped_number_ = 1;
  }
  if (!overlaps) first_overlapped_number_ = first_number_;
  spans_.clear();
  written_start_ = ~uint64_t{0};
  written_end_ = 0;
}

void GlobalRaces::begin_block() {
  first_of_block_ = first_since_barrier_ = spans_.size();
  has_acquired_ = false;
}

void GlobalRaces::begin_span(int warp) { spans_.push_back({warp, false}); }

void GlobalRaces::note_fence() {
  // The fence covers this warp's writes, and those that a barrier has ordered before it.
  const int warp = spans_.back().warp;
  for (size_t span = first_of_block_; span < spans_.size(); ++span) {
    spans_[span].fenced |= span < first_since_barrier_ || spans_[span].warp == warp;
  }
  begin_span(warp);
}

bool GlobalRaces::is_ordered_before_now(size_t span) const {
  if (spans_[span].fenced && has_acquired_) return true;
  return span >= first_of_block_ &&
         (span < first_since_barrier_ || spans_[span].warp == spans_.back().warp);
}

void GlobalRaces::check_read(uint64_t address, uint32_t size_bytes, bool non_coherent,
                             int lane) const {
  const Allocation& allocation = allocation_near(address);
  if (allocation.writers == nullptr) return;
  const uint32_t* writers = allocation.writers + (address - allocation.address);
  if (!any_since(writers, size_bytes, first_number_)) return;
  for (uint32_t byte = 0; byte < size_bytes; ++byte) {
    if (writers[byte] < first_number_ || (byte > 0 && writers[byte] == writers[byte - 1])) continue;
    const size_t span = writers[byte] - first_number_;
    const char* cause = nullptr;
    if (non_coherent) {
      cause =
          "this launch, through the read-only cache, which may be stale. Remove __ldg or "
          "const __restrict__.";
    } else if (is_ordered_before_now(span)) {
      continue;
    } else if (span >= first_of_block_) {
      cause = "another warp of the block: no barrier lies between them";
    } else if (!spans_[span].fenced) {
      cause = "another block, with no __threadfence() after the write";
    } else {
      cause = "another block, with no atomic operation to tell that it is done";
    }
    throw Fault(CUDA_ERROR_LAUNCH_FAILED,
                concat("it reads global memory at ", Hex{address}, " that was written by ", cause),
                lane);
  }
}

void GlobalRaces::check_early_read(uint64_t address, uint32_t size_bytes, int lane) const {
  const Allocation& allocation = allocation_near(address);
  if (allocation.writers == nullptr) return;
  const uint32_t* writers = allocation.writers + (address - allocation.address);
  if (!any_since(writers, size_bytes, first_overlapped_number_)) return;
  throw Fault(CUDA_ERROR_LAUNCH_FAILED,
              concat("it reads global memory at ", Hex{address},
                     " that an overlapping launch writes, before griddepcontrol.wait or through "
                     "the read-only cache"),
              lane);
}

bool GlobalRaces::note_write(uint64_t address, uint32_t size_bytes) {
  written_start_ = std::min(written_start_, address);
  written_end_ = std::max(written_end_, address + size_bytes);
  const Allocation& allocation = allocation_near(address);
  if (allocation.writers == nullptr) track_writers(address);
  uint32_t* writers = allocation.writers + (address - allocation.address);
  const auto number = static_cast<uint32_t>(first_number_ + spans_.size() - 1);
  const bool races =
      any_since(writers, size_bytes, first_number_) &&
      std::any_of(writers, writers + size_bytes, [&](uint32_t writer) {
        return writer >= first_number_ && !is_ordered_before_now(writer - first_number_);
      });
  std::fill_n(writers, size_bytes, number);
  return races;
}

}  // namespace graft::sim
