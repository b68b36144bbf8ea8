#pragma once

#include <optional>

#include "backend/operands.h"
#include "base/buffer.h"

namespace graft {

class HostStateStore final : public StateStore {
 public:
  HostStateStore(int num_floats, int num_slots)
      : num_slots_(num_slots),
        memory_(product(num_floats, num_slots + 1, sizeof(float)), Buffer::Pages::kHuge) {}

  [[nodiscard]] std::size_t size_bytes() const override { return memory_.size(); }

  // An unset slot maps to an extra slot at the end, which is never written and so stays zero. An op
  // may use fewer floats per slot than were allocated, which leaves the end of the store untouched.
  [[nodiscard]] float* state(std::optional<BlockId> slot, std::size_t num_floats) const {
    return memory_.as<float>() + slot.value_or(num_slots_) * num_floats;
  }

 private:
  int num_slots_;
  Buffer memory_;
};

}  // namespace graft
