#pragma once

#include <cstdint>
#include <map>
#include <string_view>
#include <vector>

#include "machine/shared_memory.h"

namespace graft::sim {

// A block's mbarriers, by their shared addresses, and the bulk copies that complete on them. A copy
// lands as late as it may: when a warp waits for its barrier.
class Mbarriers {
 public:
  void init(uint32_t address, uint32_t count);
  void arrive(uint32_t address, uint32_t expected_bytes);
  void start_copy(uint32_t address, uint32_t to, std::vector<uint8_t> bytes, SharedMemory& shared);
  // Whether the phase of this parity has ended.
  bool has_ended(uint32_t address, uint32_t parity, SharedMemory& shared);
  // Throws if a copy has not been awaited when the block ends.
  void check_idle(std::string_view kernel) const;

 private:
  struct Copy {
    uint32_t to;
    std::vector<uint8_t> bytes;
  };

  struct Barrier {
    void end_phase_if_complete();

    uint32_t count = 0;
    uint32_t num_missing = 0;  // Arrivals.
    int64_t missing_bytes = 0;
    uint32_t parity = 0;  // Of the current phase.
    std::vector<Copy> copies;
  };

  Barrier& find(uint32_t address);

  std::map<uint32_t, Barrier> barriers_;
};

}  // namespace graft::sim
