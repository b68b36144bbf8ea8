#pragma once

#include <sys/types.h>

#include <mutex>

#include "graft/engine.h"

namespace graft {

// A running mpirun. It keeps no state that is worth saving, so it is ended by a signal.
class MpiJob {
 public:
  // Starts the ranks and waits for rank 0 to connect. Throws OptionError.
  explicit MpiJob(const EngineOptions& options);
  MpiJob(const MpiJob&) = delete;
  MpiJob& operator=(const MpiJob&) = delete;
  ~MpiJob() { end(); }

  // Connected to rank 0. The caller closes it.
  [[nodiscard]] int socket() const { return socket_; }

  // Returns when mpirun has exited, and with it every rank. Thread-safe.
  void end();

 private:
  void launch(std::vector<std::string> words);
  bool has_exited();

  pid_t pid_ = 0;  // 0 once it has been waited for
  int socket_ = -1;
  std::mutex mutex_;
};

}  // namespace graft
