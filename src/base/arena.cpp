#include "base/arena.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/buffer.h"

namespace graft {
namespace {

Arena::Chunk map_host_chunk(std::size_t size_bytes) {
  // Large, so that most engines need one; only the pages in use cost memory.
  constexpr std::size_t kChunkBytes = std::size_t{256} << 20;
  const auto buffer =
      std::make_shared<Buffer>(std::max(size_bytes, kChunkBytes), Buffer::Pages::kHuge);
  return {{buffer, buffer->data()}, buffer->size()};
}

}  // namespace

Arena::Arena() : source_(map_host_chunk), alignment_(64), is_in_host_memory_(true) {}

std::byte* Arena::allocate_bytes(std::size_t size_bytes) {
  size_bytes = round_up(size_bytes, alignment_);
  if (chunk_ < chunks_.size() && used_bytes_ > 0 &&
      used_bytes_ + size_bytes > chunks_[chunk_].size_bytes) {
    ++chunk_;
    used_bytes_ = 0;
  }
  if (chunk_ == chunks_.size()) chunks_.emplace_back();
  if (chunks_[chunk_].size_bytes < size_bytes) chunks_[chunk_] = source_(size_bytes);
  std::byte* memory = chunks_[chunk_].memory.get() + used_bytes_;
  used_bytes_ += size_bytes;
  peak_bytes_ = std::max(peak_bytes_, used_bytes_);
#ifndef NDEBUG
  if (is_in_host_memory_) std::fill_n(memory, size_bytes, std::byte{0xFF});
#endif
  return memory;
}

}  // namespace graft
