#pragma once

#include <cstddef>
#include <memory>

namespace graft {

// Zeroed memory, aligned to a cache line. All but small buffers are mmapped: a page costs nothing
// until it is touched, and every page returns to the system when the buffer is destroyed.
class Buffer {
 public:
  enum class Pages {
    kSmall,  // touched 4 KiB at a time
    kHuge,   // 2 MiB at a time, where the system allows: faster to fill and to stream
  };

  Buffer() = default;
  // Throws std::bad_alloc.
  Buffer(std::size_t size_bytes, Pages pages);

  [[nodiscard]] std::byte* data() const { return memory_.get(); }
  [[nodiscard]] std::size_t size() const { return memory_ ? memory_.get_deleter().size_bytes : 0; }

  template <class T>
  [[nodiscard]] T* as() const {
    return reinterpret_cast<T*>(data());
  }

 private:
  struct Unmap {
    std::size_t size_bytes;
    std::size_t mapped_bytes;  // 0 if it is from the heap
    bool is_on_huge_pages;
    void operator()(std::byte* memory) const;
  };
  std::unique_ptr<std::byte, Unmap> memory_;
};

}  // namespace graft
