#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "backend/backend.h"
#include "backend/cuda/nccl.h"
#include "ranks/program/peers.h"

namespace graft {

// How the ranks exchange tensors: through MPI, in place if they are in host memory and by way of
// that if not, or from GPU to GPU through NCCL. All ranks must make the same calls in one order.
class Collective {
 public:
  explicit Collective(const Peers& peers) : peers_(peers) {}

  [[nodiscard]] const Peers& peers() const { return peers_; }

  // The backend whose tensors it will be given.
  void attach(Backend& local) { local_ = &local; }

  // For ranks that are all on GPUs. Changes to NCCL if `may_use_nccl` on every rank, and it loads
  // there and gathers what MPI does. Returns a line for the log. If NCCL hangs, it ends the job.
  std::string connect_gpus(bool may_use_nccl);

  // `parts` has a row for each rank, which begins with counts[rank] values. This rank's are filled
  // before, and all are after. The rest of each row is unspecified.
  void all_gather(Tensor parts, std::span<const int> counts);

  // Totals since start. The bytes are those of all parts, without their padding.
  [[nodiscard]] std::uint64_t num_gathers() const { return num_gathers_; }
  [[nodiscard]] std::uint64_t num_gathered_bytes() const { return num_gathered_bytes_; }

 private:
  void gather_through_host(Tensor parts, std::span<const int> counts);
  // Runs `work`, and gives every rank the message of the first on which it threw, if any.
  std::optional<std::string> first_failure(const std::function<void()>& work) const;
  std::optional<std::string> start_nccl();
  void check_nccl();

  const Peers& peers_;
  Backend* local_ = nullptr;
  std::unique_ptr<cuda::Nccl> nccl_;
  std::atomic<std::uint64_t> num_gathers_ = 0;
  std::atomic<std::uint64_t> num_gathered_bytes_ = 0;
};

}  // namespace graft
