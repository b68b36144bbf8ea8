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

// An adapter for experts has tens of thousands of matrices, too small for pages of their own.
constexpr std::size_t kMinMappedBytes = std::size_t{128} << 10;
constexpr std::align_val_t kAlignment{64};

// Linux allows a process 65,530 mappings. It joins those that touch, but each aligned buffer leaves
// a gap, and a large mixture of experts has more matrices than that. The rest go unaligned.
constexpr int kMaxAligned = 16'384;
std::atomic<int> num_aligned = 0;

}  // namespace

Buffer::Buffer(std::size_t size_bytes, Pages pages) {
  if (size_bytes == 0) return;
  if (size_bytes < kMinMappedBytes) {
    memory_ = {static_cast<std::byte*>(::operator new(size_bytes, kAlignment)),
               Unmap{size_bytes, false}};
    std::memset(data(), 0, size_bytes);
    return;
  }
  constexpr std::size_t kHugePageBytes = std::size_t{2} << 20;
  const bool is_huge = pages == Pages::kHuge && size_bytes >= kHugePageBytes;
  const std::size_t kept = round_up(size_bytes, static_cast<std::size_t>(getpagesize()));
  const bool is_aligned = is_huge && num_aligned < kMaxAligned;
  const std::size_t slack = is_aligned ? kHugePageBytes : 0;
  void* mapped = mmap(nullptr, kept + slack, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();

  auto* start = static_cast<std::byte*>(mapped);
  if (is_aligned) {
    ++num_aligned;
    const auto address = reinterpret_cast<std::uintptr_t>(start);
    const std::size_t before = round_up(address, kHugePageBytes) - address;
    if (before > 0) munmap(start, before);
    start += before;
    munmap(start + kept, slack - before);
  }
  if (is_huge) madvise(start, kept, MADV_HUGEPAGE);
  memory_ = {start, Unmap{size_bytes, is_aligned}};
}

void Buffer::Unmap::operator()(std::byte* memory) const {
  if (size_bytes < kMinMappedBytes) {
    ::operator delete(memory, kAlignment);
  } else {
    munmap(memory, size_bytes);
    if (is_aligned) --num_aligned;
  }
}

}  // namespace graft
