#include "base/arena.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace graft {

std::byte* Arena::allocate_bytes(std::size_t size_bytes) {
  constexpr std::size_t kAlignment = 64;
  // Large, so that most engines need one; only the pages in use cost memory.
  constexpr std::size_t kChunkBytes = std::size_t{256} << 20;
  size_bytes = round_up(size_bytes, kAlignment);
  if (chunk_ < chunks_.size() && used_bytes_ > 0 &&
      used_bytes_ + size_bytes > chunks_[chunk_].size()) {
    ++chunk_;
    used_bytes_ = 0;
  }
  if (chunk_ == chunks_.size()) chunks_.emplace_back();
  if (chunks_[chunk_].size() < size_bytes) {
    chunks_[chunk_] = Buffer(std::max(size_bytes, kChunkBytes), Buffer::Pages::kHuge);
  }
  std::byte* memory = chunks_[chunk_].data() + used_bytes_;
  used_bytes_ += size_bytes;
#ifndef NDEBUG
  std::fill_n(memory, size_bytes, std::byte{0xFF});
#endif
  return memory;
}

}  // namespace graft
