#include "ranks/program/collective.h"

#include <fmt/format.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <numeric>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "ranks/thrown.h"

namespace graft {
namespace {

constexpr std::chrono::seconds kNcclTimeLimit{180};

void require_nccl_is_wanted() {
  const char* setting = std::getenv("GRAFT_NCCL");
  if (setting != nullptr && std::string_view(setting) == "0") {
    throw std::runtime_error("GRAFT_NCCL=0 turns NCCL off.");
  }
}

}  // namespace

void Collective::all_gather(Tensor parts, std::span<const int> counts) {
  const std::size_t total = std::reduce(counts.begin(), counts.end(), std::size_t{0});
  if (total == 0) return;
  if (nccl_) {
    nccl_->all_gather(parts);
  } else if (local_->traits().is_asynchronous) {
    gather_through_host(parts, counts);
  } else {
    peers_.all_gather(parts.data, parts.cols, counts);
  }
  ++num_gathers_;
  num_gathered_bytes_ += total * sizeof(float);
}

void Collective::gather_through_host(Tensor parts, std::span<const int> counts) {
  const auto part_of = [&](int rank) { return Tensor{parts.row(rank), 1, counts[rank]}; };
  const auto memory = std::make_unique_for_overwrite<float[]>(product(parts.rows, parts.cols));
  const Tensor on_host{memory.get(), parts.rows, parts.cols};
  std::ranges::copy(local_->read(part_of(peers_.rank())), on_host.row(peers_.rank()));
  peers_.all_gather(on_host.data, on_host.cols, counts);
  for (int rank = 0; rank < parts.rows; ++rank) {
    if (rank == peers_.rank()) continue;
    local_->write({on_host.row(rank), product(counts[rank])}, part_of(rank));
  }
}

std::string Collective::connect_gpus(bool may_use_nccl) {
  const std::string through_mpi = "The GPUs exchange tensors through host memory and MPI. ";
  const auto veto = first_failure([&] {
    require_nccl_is_wanted();
    if (!may_use_nccl) throw std::runtime_error("NCCL needs a GPU for each rank.");
  });
  if (veto) return through_mpi + *veto;
  // A call that hangs inside NCCL cannot be cancelled, and may leave the GPU's stream blocked.
  auto started = std::async(std::launch::async, [&] { return start_nccl(); });
  if (started.wait_for(kNcclTimeLimit) != std::future_status::ready) {
    fmt::print(stderr,
               "graft-rank: {}: NCCL has not connected the GPUs in {} seconds. Try "
               "NCCL_P2P_DISABLE=1, or GRAFT_NCCL=0 to do without it.\n",
               peers_.name(), kNcclTimeLimit.count());
    _exit(1);
  }
  if (const auto failure = started.get()) {
    nccl_.reset();
    return through_mpi + *failure;
  }
  return fmt::format("The GPUs exchange tensors through NCCL {}.", nccl_->version());
}

std::optional<std::string> Collective::first_failure(const std::function<void()>& work) const {
  std::optional<std::string> failure;
  if (const auto thrown = attempt(work)) {
    failure = fmt::format("{}: {}", peers_.name(), thrown->message);
  }
  if (peers_.rank() != 0) {
    peers_.send(0, Peers::Kind::kReport, pack(failure));
    return Unpacker(peers_.receive(0, Peers::Kind::kStep)).next<std::optional<std::string>>();
  }
  for (int rank = 1; rank < peers_.size(); ++rank) {
    Unpacker report(peers_.receive(rank, Peers::Kind::kReport));
    if (!failure) failure = report.next<std::optional<std::string>>();
  }
  peers_.send_to_others(Peers::Kind::kStep, pack(failure));
  return failure;
}

std::optional<std::string> Collective::start_nccl() {
  std::string id;
  auto failure = first_failure([&] {
    nccl_ = cuda::load_nccl(*local_);
    if (peers_.rank() == 0) id = nccl_->make_id();
  });
  if (failure) return failure;
  if (peers_.rank() == 0) {
    peers_.send_to_others(Peers::Kind::kStep, id);
  } else {
    id = peers_.receive(0, Peers::Kind::kStep);
  }
  failure = first_failure([&] { nccl_->join(id, peers_.rank(), peers_.size()); });
  return failure ? failure : first_failure([&] { check_nccl(); });
}

// NCCL chooses its protocol by the size of a message, so this tries a small and a large one.
void Collective::check_nccl() {
  std::vector<std::vector<float>> expected;
  const int size = peers_.size();
  // MPI goes first, so that a rank on which NCCL fails leaves no other waiting in MPI.
  for (const int count : {48, 1 << 18}) {
    std::vector<float>& values = expected.emplace_back(product(size, count));
    const std::span own = std::span(values).subspan(product(peers_.rank(), count), count);
    std::iota(own.begin(), own.end(), static_cast<float>(peers_.rank() * count + 1));
    peers_.all_gather(values.data(), count, std::vector(size, count));
  }
  bool agrees = true;
  for (const std::vector<float>& values : expected) {
    const auto owned = local_->allocate_owned(size, static_cast<int>(values.size()) / size);
    const Tensor parts = owned->view();
    const Tensor own = parts.slice(peers_.rank(), peers_.rank() + 1);
    local_->write(std::vector<float>(values.size()), parts);
    local_->write(std::span(values).subspan(product(peers_.rank(), own.cols), own.cols), own);
    nccl_->all_gather(parts);
    agrees = local_->read(parts) == values && agrees;
  }
  if (!agrees) throw std::runtime_error("NCCL gathered other values than MPI did. Update NCCL.");
}

}  // namespace graft
