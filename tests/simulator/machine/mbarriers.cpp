#include "machine/mbarriers.h"

#include <algorithm>

#include "fault.h"

namespace graft::sim {

void Mbarriers::Barrier::end_phase_if_complete() {
  if (num_missing != 0 || missing_bytes != 0) return;
  parity ^= 1;
  num_missing = count;
}

Mbarriers::Barrier& Mbarriers::find(uint32_t address) {
  const auto found = barriers_.find(address);
  if (found != barriers_.end()) return found->second;
  throw Fault(CUDA_ERROR_LAUNCH_FAILED,
              concat("no mbarrier has been initialized at offset ", address - kSharedBase));
}

void Mbarriers::init(uint32_t address, uint32_t count) { barriers_[address] = {count, count}; }

void Mbarriers::arrive(uint32_t address, uint32_t expected_bytes) {
  Barrier& barrier = find(address);
  if (barrier.num_missing == 0) {
    throw Fault(CUDA_ERROR_LAUNCH_FAILED,
                "more threads arrive in one phase than the mbarrier counts");
  }
  barrier.missing_bytes += expected_bytes;
  --barrier.num_missing;
  barrier.end_phase_if_complete();
}

void Mbarriers::start_copy(uint32_t address, uint32_t to, std::vector<uint8_t> bytes,
                           SharedMemory& shared) {
  if (shared.checks_races()) shared.note_bulk_copy(to, bytes.size(), true);
  find(address).copies.push_back({to, std::move(bytes)});
}

bool Mbarriers::has_ended(uint32_t address, uint32_t parity, SharedMemory& shared) {
  Barrier& barrier = find(address);
  if (barrier.parity == parity && barrier.num_missing == 0) {
    // Copies beyond the expected bytes stay in flight.
    auto copy = barrier.copies.begin();
    for (; copy != barrier.copies.end() && barrier.missing_bytes > 0; ++copy) {
      std::ranges::copy(copy->bytes, shared.at(copy->to));
      if (shared.checks_races()) shared.note_bulk_copy(copy->to, copy->bytes.size(), false);
      barrier.missing_bytes -= std::ssize(copy->bytes);
    }
    barrier.copies.erase(barrier.copies.begin(), copy);
    barrier.end_phase_if_complete();
  }
  return barrier.parity != parity;
}

void Mbarriers::check_idle(std::string_view kernel) const {
  for (const auto& [address, barrier] : barriers_) {
    if (barrier.copies.empty()) continue;
    throw Fault(CUDA_ERROR_LAUNCH_FAILED,
                concat("kernel ", kernel, ": a block ends before its bulk copy has been awaited"));
  }
}

}  // namespace graft::sim
