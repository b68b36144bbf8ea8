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

// Exchanges tensors between ranks. CPU tensors go through MPI in place. GPU tensors go through
// NCCL, or else through host memory and MPI. All ranks must make the same calls in the same order.
class Collective {
 public:
  explicit Collective(const Peers& peers) : peers_(peers) {}

  [[nodiscard]] const Peers& peers() const { return peers_; }

  // Sets the backend that owns the tensors passed to all_gather().
  void attach(Backend& local) { local_ = &local; }

  // Call when all ranks are on GPUs. Switches to NCCL if, on every rank, `may_use_nccl` is true,
  // NCCL loads, and a test all-gather matches MPI's. Returns a log line. A hang ends the job.
  std::string connect_gpus(bool may_use_nccl);

  // `parts` has a row for each rank, of which the first counts[rank] values matter. This rank's row
  // must be filled on entry, and all rows are on return. The rest of each row is unspecified.
  void all_gather(Tensor parts, std::span<const int> counts);

  // Totals since start. The bytes are those of all parts, without their padding.
  [[nodiscard]] std::uint64_t num_gathers() const { return num_gathers_; }
  [[nodiscard]] std::uint64_t num_gathered_bytes() const { return num_gathered_bytes_; }

 private:
  void gather_through_host(Tensor parts, std::span<const int> counts);
  // Runs `work` on every rank. All ranks get the error of the lowest rank where it threw, if any.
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
