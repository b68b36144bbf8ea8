#pragma once

#include <memory>
#include <numeric>
#include <span>
#include <vector>

#include "layers/step.h"

namespace graft {

// Holds the target's hidden states from the step that computes them until a draft head reads them.
// A slot has one token's state at each tap.
class TapStore {
 public:
  static constexpr int kZeros = 0;  // a slot that is never free, for a state that is not known

  TapStore(Backend& backend, std::vector<int> depths, int num_slots, int width)
      : backend_(backend), depths_(std::move(depths)), free_(num_slots - 1) {
    std::iota(free_.rbegin(), free_.rend(), 1);
    for (std::size_t tap = 0; tap < depths_.size(); ++tap) {
      const Tensor states = states_.emplace_back(backend.allocate_owned(num_slots, width))->view();
      backend.write(std::vector<float>(width), states.slice(kZeros, kZeros + 1));
    }
  }

  // Makes the step store each of its rows, and returns their slots. With too few free slots, it
  // does nothing and returns none.
  std::vector<int> tap(Step& step) {
    const int count = step.rows.count();
    if (count > std::ssize(free_)) return {};
    std::vector<int> slots(free_.rbegin(), free_.rbegin() + count);
    free_.resize(free_.size() - count);
    step.taps = {depths_, [this, slots](int index, Tensor hidden) {
                   backend_.scatter_rows(hidden, slots, states_[index]->view());
                 }};
    return slots;
  }

  // A new tensor for each tap.
  [[nodiscard]] std::vector<Tensor> read(std::span<const int> slots) const {
    std::vector<Tensor> taps;
    for (const auto& states : states_) {
      taps.push_back(backend_.allocate(static_cast<int>(slots.size()), states->view().cols));
      backend_.gather_rows(states->view(), slots, taps.back());
    }
    return taps;
  }

  // Ops that are queued may still use the slot.
  void release(int slot) { free_.push_back(slot); }

 private:
  Backend& backend_;
  std::vector<int> depths_;
  std::vector<std::unique_ptr<OwnedTensor>> states_;  // for each tap, [slots, width]
  std::vector<int> free_;
};

}  // namespace graft
