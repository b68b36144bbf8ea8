#pragma once

#include <cstddef>
#include <vector>

#include "base/buffer.h"

namespace graft {

// Stack-like memory for temporaries. It grows to the most that was ever in use at once, and after
// that allocates nothing.
class Arena {
 public:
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

  // Uninitialized, and aligned to a cache line. Builds with assertions fill it with NaNs.
  std::byte* allocate_bytes(std::size_t size_bytes);

  template <class T>
  T* allocate(std::size_t count) {
    return reinterpret_cast<T*>(allocate_bytes(count * sizeof(T)));
  }

 private:
  std::vector<Buffer> chunks_;
  std::size_t chunk_ = 0;
  std::size_t used_bytes_ = 0;
};

}  // namespace graft
