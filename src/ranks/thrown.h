#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "graft/errors.h"
#include "ranks/wire.h"

namespace graft {

// An exception on its way to another process.
struct Thrown {
  std::size_t type = 0;
  Fault fault = Fault::kOther;
  std::string subject;
  std::string message;

  static Thrown of(const std::exception& exception);
  [[noreturn]] void rethrow() const;
};
GRAFT_MEMBERS(Thrown, type, fault, subject, message)

// Runs work(), and returns what it threw, if anything.
template <class Work>
std::optional<Thrown> attempt(const Work& work) {
  try {
    work();
    return std::nullopt;
  } catch (const std::exception& exception) {
    return Thrown::of(exception);
  }
}

}  // namespace graft
