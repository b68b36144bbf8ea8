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

// The host and device addresses of one range of a Mirror.
struct Staged {
  std::byte* host = nullptr;
  std::byte* device = nullptr;
};

// The staging buffers of one submission: the table of arguments that is uploaded, and the results
// that are downloaded. Each direction takes one copy, plus one for each range that overflows. The
// table's fixed part grows down from kFixedBytes and its variable part grows up, so that addresses
// in the fixed part do not depend on the size of the variable part.
class Staging {
 public:
  static constexpr std::size_t kFixedBytes = std::size_t{2} << 20;
  static constexpr std::size_t kTableBytes = std::size_t{8} << 20;
  static constexpr std::size_t kResultBytes = std::size_t{1} << 20;

  // `table` and `results` are device buffers of kTableBytes and kResultBytes. All Stagings share
  // them, which is safe because submissions run in order.
  Staging(std::shared_ptr<Device> device, DeviceBuffer table, DeviceBuffer results);

  // Each returns a range aligned to 16 bytes.
  Staged add_fixed(std::size_t size_bytes);
  Staged add_variable(std::size_t size_bytes);
  Staged add_result(std::size_t size_bytes);

  [[nodiscard]] bool is_submitted() const { return state_ != State::kOpen; }
  [[nodiscard]] bool is_done() const { return state_ == State::kDone; }

  // send() queues the upload before the launches, and fetch() the download after them. The device
  // must be current.
  void send();
  void fetch();
  // Returns once the results are in host memory.
  void wait();
  // For a submission that is known to have finished, or that will never be sent.
  void mark_done() { state_ = State::kDone; }
  // Empties a finished Staging for reuse.
  void reopen();

 private:
  enum class State { kOpen, kSubmitted, kDone };

  // A range that did not fit in the table or the results, and is copied separately.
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
  // Pinning is slow, so the pinned blocks of overflows are kept for reuse, as (size, block).
  std::vector<std::pair<std::size_t, std::shared_ptr<std::byte>>> pinned_;
};

}  // namespace graft::cuda
