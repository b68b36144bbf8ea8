#include "ranks/program/peers.h"

#include <fmt/format.h>
#include <mpi.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <limits>
#include <stdexcept>
#include <thread>
#include <vector>

#include "base/arithmetic.h"

namespace graft {
namespace {

using namespace std::chrono_literals;

// MPI's own waits spin indefinitely. This one yields for 2 ms and then sleeps for a sixteenth of
// the time waited so far, so it overshoots by at most a sixteenth.
template <class IsReady>
void wait_until(const IsReady& is_ready, std::chrono::milliseconds longest_sleep = 4ms) {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point start = Clock::now();
  while (!is_ready()) {
    const Clock::duration waited = Clock::now() - start;
    if (waited < 2ms) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min<Clock::duration>(waited / 16, longest_sleep));
    }
  }
}

void wait_for(std::span<MPI_Request> requests) {
  wait_until([&] {
    int are_done = 0;
    MPI_Testall(static_cast<int>(requests.size()), requests.data(), &are_done, MPI_STATUSES_IGNORE);
    return are_done != 0;
  });
}

MPI_Request start_sending(int to, Peers::Kind kind, std::string_view message) {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Isend(message.data(), as_message_count(message.size()), MPI_BYTE, to, static_cast<int>(kind),
            MPI_COMM_WORLD, &request);
  return request;
}

}  // namespace

int as_message_count(std::size_t count) {
  if (count <= std::numeric_limits<int>::max()) return static_cast<int>(count);
  throw std::length_error("a message between ranks is too long; lower --max-num-batched-tokens");
}

Peers::Peers() {
  int thread_support = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &thread_support);
  if (thread_support < MPI_THREAD_MULTIPLE) {
    throw std::runtime_error("this MPI was built without threads; install another build");
  }
  MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
  MPI_Comm_size(MPI_COMM_WORLD, &size_);
  MPI_Comm machine = MPI_COMM_NULL;
  MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine);
  MPI_Comm_rank(machine, &local_rank_);
  MPI_Comm_size(machine, &local_size_);
  MPI_Comm_free(&machine);
  std::array<char, MPI_MAX_PROCESSOR_NAME> host{};
  int length = 0;
  MPI_Get_processor_name(host.data(), &length);
  name_ = fmt::format("Rank {}, on {}", rank_, host.data());
}

void Peers::send(int to, Kind kind, std::string_view message) const {
  MPI_Request request = start_sending(to, kind, message);
  wait_for({&request, 1});
}

void Peers::send_to_others(Kind kind, std::string_view message) const {
  std::vector<MPI_Request> requests;
  for (int to = 0; to < size_; ++to) {
    if (to != rank_) requests.push_back(start_sending(to, kind, message));
  }
  wait_for(requests);
}

std::string Peers::receive(int from, Kind kind) const {
  MPI_Message handle = MPI_MESSAGE_NULL;
  MPI_Status status;
  const auto has_arrived = [&] {
    int is_there = 0;
    MPI_Improbe(from, static_cast<int>(kind), MPI_COMM_WORLD, &is_there, &handle, &status);
    return is_there != 0;
  };
  // The thread that waits for adapters competes with steps for a core, so it polls less often.
  wait_until(has_arrived, kind == Kind::kAdapter ? 20ms : 4ms);
  int size_bytes = 0;
  MPI_Get_count(&status, MPI_BYTE, &size_bytes);
  std::string message(size_bytes, '\0');
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Imrecv(message.data(), size_bytes, MPI_BYTE, &handle, &request);
  wait_for({&request, 1});
  return message;
}

void Peers::all_gather(float* values, int stride, std::span<const int> counts) const {
  std::vector<int> offsets(size_);
  for (int rank = 0; rank < size_; ++rank) offsets[rank] = as_message_count(product(rank, stride));
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Iallgatherv(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, values, counts.data(), offsets.data(),
                  MPI_FLOAT, MPI_COMM_WORLD, &request);
  wait_for({&request, 1});
}

}  // namespace graft
