#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <vector>

#include "base/digest.h"
#include "checkpoint/ledger.h"

namespace graft {

// Tells whether a checkpoint's mapped files still hold what they held when it was made. A file
// whose time has changed passes if the start of each of its tensors has not, as after `touch`.
class FileWatch {
 public:
  // The ledger must outlive it.
  explicit FileWatch(const Ledger& ledger);

  // Throws CheckpointError, which names the file. May be called from any thread.
  void require_unchanged() const;

 private:
  struct Watched {
    std::vector<const StoredTensor*> tensors;
    std::int64_t write_time_ns = 0;
    Digest sample;
  };

  mutable std::mutex mutex_;
  mutable std::map<const FileBytes*, Watched> files_;
};

}  // namespace graft
