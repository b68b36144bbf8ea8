#include "base/buffer.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <new>

#include "base/arithmetic.h"

namespace graft {

Buffer::Buffer(std::size_t size_bytes, Pages pages) {
  if (size_bytes == 0) return;
  constexpr std::size_t kHugePageBytes = std::size_t{2} << 20;
  const bool is_huge = pages == Pages::kHuge && size_bytes >= kHugePageBytes;
  const std::size_t kept = round_up(size_bytes, static_cast<std::size_t>(getpagesize()));
  const std::size_t slack = is_huge ? kHugePageBytes : 0;
  void* mapped = mmap(nullptr, kept + slack, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();

  auto* start = static_cast<std::byte*>(mapped);
  if (is_huge) {
    const auto address = reinterpret_cast<std::uintptr_t>(start);
    const std::size_t before = round_up(address, kHugePageBytes) - address;
    if (before > 0) munmap(start, before);
    start += before;
    munmap(start + kept, slack - before);
    madvise(start, kept, MADV_HUGEPAGE);
  }
  memory_ = {start, Unmap{size_bytes}};
}

void Buffer::Unmap::operator()(std::byte* memory) const { munmap(memory, size_bytes); }

}  // namespace graft
