#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "backend/cuda/stream.h"

namespace graft::cuda {

// Memoizes data put into the stream's table during the current submission. All layers of a step
// pass the same sequences, and so can share one copy. Keep it in CudaBackend::state().
template <class Value>
class TableMemo {
 public:
  // All the numbers that a value depends on.
  using Key = std::vector<std::int32_t>;

  // Calls make() unless it has been called for an equal key in this submission.
  template <class Make>
  Value get(const Stream& stream, Key key, const Make& make) {
    if (std::exchange(submission_, stream.num_submissions()) != stream.num_submissions()) {
      entries_.clear();
    }
    const auto found = std::ranges::find(entries_, key, &Entry::first);
    if (found != entries_.end()) return found->second;
    return entries_.emplace_back(std::move(key), make()).second;
  }

 private:
  using Entry = std::pair<Key, Value>;

  std::uint64_t submission_ = 0;
  std::vector<Entry> entries_;
};

}  // namespace graft::cuda
