#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <vector>

#include "base/digest.h"
#include "checkpoint/ledger.h"

namespace graft {

// Detects whether a checkpoint's mapped files have changed since the watch was created. A file with
// a new mtime still passes if the first bytes of each tensor are unchanged, as after `touch`.
class FileWatch {
 public:
  // The ledger must outlive the watch.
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
