#pragma once

#include <memory>
#include <string>

#include "backend/cuda/open.h"

namespace graft::cuda {

// One rank's end of an NCCL communicator. Every failure is a DeviceError.
class Nccl {
 public:
  Nccl() = default;
  Nccl(const Nccl&) = delete;
  Nccl& operator=(const Nccl&) = delete;
  virtual ~Nccl() = default;

  // Such as "2.27.3".
  [[nodiscard]] virtual std::string version() const = 0;
  // One rank makes an id, and all join with it. join() returns once all have.
  [[nodiscard]] virtual std::string make_id() const = 0;
  virtual void join(const std::string& id, int rank, int num_ranks) = 0;

  // Fills row r of `parts` with rank r's row r. Submits the backend's pending ops and queues the
  // all-gather after them, so later ops see the result. Does not wait.
  virtual void all_gather(Tensor parts) = 0;
};

// Loads libnccl.so.2 for the GPU of `backend`, which must come from open_gpu and outlive the
// result's use. Builds without nvcc define this function too.
std::unique_ptr<Nccl> load_nccl(Backend& backend);

}  // namespace graft::cuda
