#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

namespace graft {

// A stack allocator for temporaries. It grows to its peak usage, and after that requests no more
// memory from the system.
class Arena {
 public:
  struct Chunk {
    std::shared_ptr<std::byte> memory;
    std::size_t size_bytes = 0;
  };
  // Gives a chunk of at least that size, or throws std::bad_alloc.
  using Source = std::function<Chunk(std::size_t size_bytes)>;

  // An arena in host memory. Builds with assertions fill each allocation with NaNs.
  Arena();
  // In memory that the arena never touches, such as a device's.
  Arena(Source source, std::size_t alignment) : source_(std::move(source)), alignment_(alignment) {}

  // Frees, when it ends, everything allocated since it began.
  class Scope {
   public:
    explicit Scope(Arena& arena) : arena_(arena), chunk_(arena.chunk_), used_(arena.used_bytes_) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() {
      arena_.chunk_ = chunk_;
      arena_.used_bytes_ = used_;
    }

   private:
    Arena& arena_;
    std::size_t chunk_;
    std::size_t used_;
  };

  // Uninitialized, and aligned to a cache line.
  std::byte* allocate_bytes(std::size_t size_bytes);

  template <class T>
  T* allocate(std::size_t count) {
    return reinterpret_cast<T*>(allocate_bytes(count * sizeof(T)));
  }

  // The peak number of bytes in use in any one chunk.
  [[nodiscard]] std::size_t peak_bytes() const { return peak_bytes_; }

 private:
  Source source_;
  std::size_t alignment_;
  bool is_in_host_memory_ = false;
  std::size_t peak_bytes_ = 0;
  std::vector<Chunk> chunks_;
  std::size_t chunk_ = 0;
  std::size_t used_bytes_ = 0;
};

}  // namespace graft
