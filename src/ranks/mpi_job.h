#pragma once

#include <sys/types.h>

#include <mutex>
#include <optional>

#include "graft/engine.h"
#include "replicas/seating.h"

namespace graft {

// graft-rank's arguments are the front end's socket and, in a replica, a word for each process of
// the job: this one for the relay, or a Seat such as 0/2.
inline constexpr const char* kRelayWord = "relay";

// A running mpirun. It keeps no state that is worth saving, so it is ended by a signal.
class MpiJob {
 public:
  // Starts the ranks and waits for rank 0 to connect. Throws OptionError.
  MpiJob(const EngineOptions& options, const std::optional<Seating>& seating);
  MpiJob(const MpiJob&) = delete;
  MpiJob& operator=(const MpiJob&) = delete;
  ~MpiJob() { end(); }

  // Connected to rank 0. The caller closes it.
  [[nodiscard]] int socket() const { return socket_; }

  // Returns when mpirun has exited, and with it every rank. Thread-safe.
  void end();
  // Ends the job, and tells whether a rank had died of a fault of its own, such as SIGSEGV.
  [[nodiscard]] bool has_crashed();

 private:
  void launch(std::vector<std::string> words, const char* flag);
  bool has_exited();

  pid_t pid_ = 0;  // 0 once it has been waited for
  int wait_status_ = 0;
  int socket_ = -1;
  std::mutex mutex_;
};

}  // namespace graft
