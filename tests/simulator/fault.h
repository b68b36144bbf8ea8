#pragma once

#include <cstdint>
#include <cstdlib>
#include <sstream>
#include <stdexcept>
#include <string>

// The library hides its own symbols, and exports what this header declares.
#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

namespace graft::sim {

// Prints as hexadecimal in concat().
struct Hex {
  uint64_t value;
  friend std::ostream& operator<<(std::ostream& out, Hex hex) {
    return out << "0x" << std::hex << hex.value << std::dec;
  }
};

template <typename... Parts>
[[gnu::cold, gnu::noinline]] std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// Thrown by everything below the driver API, which turns it into a result code.
struct Fault : std::runtime_error {
  Fault(CUresult result, const std::string& cause, int guilty_lane = -1)
      : std::runtime_error(cause), code(result), lane(guilty_lane) {}

  CUresult code;
  int lane;  // The lane of the running warp that is at fault, or -1.
};

// Rejects PTX that is malformed, unknown to the simulator, or against its rules.
template <typename... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  throw Fault(CUDA_ERROR_INVALID_PTX, concat(parts...));
}

}  // namespace graft::sim
