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

  // Row r of `parts` becomes that of rank r. It submits the backend's ops and queues the gather
  // behind them, so later ops see the result, and it does not wait.
  virtual void all_gather(Tensor parts) = 0;
};

// Loads libnccl.so.2 for the GPU of a backend that open_gpu made, which must outlive its use. It is
// there in builds without nvcc too.
std::unique_ptr<Nccl> load_nccl(Backend& backend);

}  // namespace graft::cuda
