#pragma once

#include "backend/host/delta_task.h"
#include "backend/operands.h"
#include "base/arena.h"
#include "base/buffer.h"
#include "base/thread_pool.h"

namespace graft {

class HostStateStore final : public StateStore {
 public:
  HostStateStore(int num_floats, int num_slots);

  [[nodiscard]] std::size_t size_bytes() const override { return memory_.size(); }

  // Backend::convolve and Backend::delta_rule.
  void convolve(const ConvOp& op, std::span<const float> taps, ThreadPool& pool, Arena& arena);
  void delta_rule(const DeltaOp& op, Tensor decays, Tensor strengths, DeltaKernel kernel,
                  ThreadPool& pool);

 private:
  // An unset slot maps to an extra slot at the end, which is never written and so stays zero. An op
  // may use fewer floats per slot than were allocated, which leaves the end of the store untouched.
  [[nodiscard]] float* state(std::optional<BlockId> slot, std::size_t num_floats) const {
    return memory_.as<float>() + slot.value_or(num_slots_) * num_floats;
  }

  int num_slots_;
  Buffer memory_;
};

}  // namespace graft
