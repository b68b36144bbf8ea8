#pragma once

#include <cstddef>
#include <span>

namespace graft {

// Keeps the process alive when a file is truncated while it is mapped. Reading beyond the new end
// would raise SIGBUS; under a guard the whole mapping turns to zeros, and the reader finds that out
// afterwards from was_cut().
//
// The first guard installs a handler for the rest of the process's life. Any other SIGBUS goes to
// the handler that was there before.
class MappingGuard {
 public:
  explicit MappingGuard(std::span<const std::byte> mapping);
  MappingGuard(const MappingGuard&) = delete;
  MappingGuard& operator=(const MappingGuard&) = delete;
  ~MappingGuard();

  [[nodiscard]] bool was_cut() const;

  struct Slot;

 private:
  Slot* slot_;
};

}  // namespace graft
