#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "backend/cuda/device.h"

namespace graft::cuda {

// Pinned host memory, and the same amount on the GPU, to be copied one way or the other.
struct Mirror {
  std::shared_ptr<std::byte> host;
  DeviceBuffer device;
};

// The same bytes in both halves of a Mirror.
struct Staged {
  std::byte* host = nullptr;
  std::byte* device = nullptr;
};

// What one submission sends to the GPU and gets back. Each way takes one copy unless it is large.
// The table of arguments grows in both directions from one point, so that the addresses in its
// fixed part do not depend on the size of its variable part.
class Staging {
 public:
  static constexpr std::size_t kFixedBytes = std::size_t{2} << 20;
  static constexpr std::size_t kTableBytes = std::size_t{8} << 20;
  static constexpr std::size_t kResultBytes = std::size_t{1} << 20;

  // Submissions run in order, so all share the GPU's halves: buffers of the sizes above.
  Staging(std::shared_ptr<Device> device, DeviceBuffer table, DeviceBuffer results);

  // All three are aligned to 16 bytes.
  Staged add_fixed(std::size_t size_bytes);
  Staged add_variable(std::size_t size_bytes);
  Staged add_result(std::size_t size_bytes);

  [[nodiscard]] bool is_submitted() const { return state_ != State::kOpen; }
  [[nodiscard]] bool is_done() const { return state_ == State::kDone; }

  // These two queue the copies that go before and after the launches. The device must be current.
  void send();
  void fetch();
  // Returns once the results are in host memory.
  void wait();
  // For one that is known to have ended, or that will never be sent.
  void mark_done() { state_ = State::kDone; }
  // Makes one that is done empty and open again.
  void reopen();

 private:
  enum class State { kOpen, kSubmitted, kDone };

  // What did not fit, with copies of its own.
  struct Overflow {
    Mirror mirror;
    bool is_result = false;
  };

  Staged overflow(std::size_t size_bytes, bool is_result);
  [[nodiscard]] std::shared_ptr<std::byte> pin(std::size_t size_bytes) const;

  std::shared_ptr<Device> device_;
  Mirror table_;
  Mirror results_;
  std::shared_ptr<CUevent_st> finished_;
  State state_ = State::kOpen;
  std::size_t table_begin_ = kFixedBytes;
  std::size_t table_end_ = kFixedBytes;
  std::size_t results_end_ = 0;
  std::vector<Overflow> overflows_;
  // Pinning is slow, so the blocks of overflows are kept, with their sizes, to be used again.
  std::vector<std::pair<std::size_t, std::shared_ptr<std::byte>>> pinned_;
};

}  // namespace graft::cuda
