#include "base/buffer.h"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstring>
#include <new>

#include "base/arithmetic.h"

namespace graft {
namespace {

// Smaller buffers come from the heap: an MoE adapter has tens of thousands of small matrices.
constexpr std::size_t kMinMappedBytes = std::size_t{128} << 10;
constexpr std::align_val_t kAlignment{64};
constexpr std::size_t kHugePageBytes = std::size_t{2} << 20;

// Linux allows a process 65,530 mappings, and merges adjacent ones. Aligning a buffer to huge pages
// leaves a gap that prevents merging, and a large MoE model has more matrices than the limit, so
// only this many buffers get huge pages.
constexpr int kMaxOnHugePages = 16'384;
std::atomic<int> num_on_huge_pages = 0;

std::byte* map_zeros(std::size_t size_bytes) {
  void* mapped = mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  return static_cast<std::byte*>(mapped);
}

std::byte* map_huge_pages(std::size_t size_bytes) {
  std::byte* start = map_zeros(size_bytes + kHugePageBytes);
  const auto address = reinterpret_cast<std::uintptr_t>(start);
  const std::size_t before = round_up(address, kHugePageBytes) - address;
  if (before > 0) munmap(start, before);
  start += before;
  munmap(start + size_bytes, kHugePageBytes - before);
  madvise(start, size_bytes, MADV_HUGEPAGE);
  return start;
}

}  // namespace

Buffer::Buffer(std::size_t size_bytes, Pages pages) {
  if (size_bytes == 0) return;
  const std::size_t in_pages = round_up(size_bytes, static_cast<std::size_t>(getpagesize()));
  if (size_bytes < kMinMappedBytes) {
    memory_ = {static_cast<std::byte*>(::operator new(size_bytes, kAlignment)),
               Unmap{size_bytes, 0, false}};
    std::memset(data(), 0, size_bytes);
  } else if (pages == Pages::kSmall || size_bytes < kHugePageBytes) {
    memory_ = {map_zeros(in_pages), Unmap{size_bytes, in_pages, false}};
  } else if (num_on_huge_pages < kMaxOnHugePages) {
    memory_ = {map_huge_pages(in_pages), Unmap{size_bytes, in_pages, true}};
    ++num_on_huge_pages;
  } else {
    // Some Linux versions align every large mapping to 2 MiB. Padding keeps mappings adjacent.
    const std::size_t padded = round_up(size_bytes, kHugePageBytes);
    memory_ = {map_zeros(padded), Unmap{size_bytes, padded, false}};
    madvise(data(), padded, MADV_NOHUGEPAGE);
  }
}

void Buffer::Unmap::operator()(std::byte* memory) const {
  if (mapped_bytes == 0) return ::operator delete(memory, kAlignment);
  munmap(memory, mapped_bytes);
  if (is_on_huge_pages) --num_on_huge_pages;
}

}  // namespace graft
