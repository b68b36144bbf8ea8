#include "ranks/program/peers.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <limits>
#include <sstream>
#include <stdexcept>
#include <thread>
#include <vector>

#include "base/arithmetic.h"
#include "ranks/mpi_job.h"

namespace graft {
namespace {

using namespace std::chrono_literals;

struct Patience {
  std::chrono::milliseconds spin = 2ms;
  std::chrono::milliseconds longest_sleep = 4ms;
};

// These threads compete with steps for a core.
constexpr Patience kForAdapters{.longest_sleep = 20ms};
constexpr Patience kForRelayed{.spin = 0ms};

// MPI's own waits spin indefinitely. This one yields at first and then sleeps for a sixteenth of
// the time waited so far, so it overshoots by little more than a sixteenth.
template <class IsReady>
void wait_until(const IsReady& is_ready, const Patience& patience) {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point start = Clock::now();
  while (!is_ready()) {
    const Clock::duration waited = Clock::now() - start;
    if (waited < patience.spin) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(
          std::clamp<Clock::duration>(waited / 16, 125us, patience.longest_sleep));
    }
  }
}

void wait_for(std::span<MPI_Request> requests) {
  const auto are_done = [&] {
    int flag = 0;
    MPI_Testall(static_cast<int>(requests.size()), requests.data(), &flag, MPI_STATUSES_IGNORE);
    return flag != 0;
  };
  wait_until(are_done, {});
}

MPI_Request start_sending(MPI_Comm group, int to, Peers::Kind kind, std::string_view message) {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Isend(message.data(), as_message_count(message.size()), MPI_BYTE, to, static_cast<int>(kind),
            group, &request);
  return request;
}

std::string receive_in(MPI_Comm group, int from, Peers::Kind kind, const Patience& patience) {
  MPI_Message handle = MPI_MESSAGE_NULL;
  MPI_Status status;
  const auto has_arrived = [&] {
    int is_there = 0;
    MPI_Improbe(from, static_cast<int>(kind), group, &is_there, &handle, &status);
    return is_there != 0;
  };
  wait_until(has_arrived, patience);
  int size_bytes = 0;
  MPI_Get_count(&status, MPI_BYTE, &size_bytes);
  std::string message(size_bytes, '\0');
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Imrecv(message.data(), size_bytes, MPI_BYTE, &handle, &request);
  wait_for({&request, 1});
  return message;
}

Seat parse_seat(const std::string& word) {
  Seat seat;
  char slash = 0;
  std::istringstream(word) >> seat.index >> slash >> seat.count;
  if (slash == '/' && seat.index >= 0 && seat.index < seat.count) return seat;
  throw std::invalid_argument(fmt::format("'{}' is not a seat such as 0/2", word));
}

}  // namespace

int as_message_count(std::size_t count) {
  if (count <= std::numeric_limits<int>::max()) return static_cast<int>(count);
  throw std::length_error("a message between ranks is too long; lower --max-num-batched-tokens");
}

Peers::Peers(const std::vector<std::string>& seats)
    : has_relay_(!seats.empty() && seats.front() == kRelayWord) {
  int thread_support = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &thread_support);
  if (thread_support < MPI_THREAD_MULTIPLE) {
    throw std::runtime_error("this MPI was built without threads; install another build");
  }
  MPI_Comm_rank(MPI_COMM_WORLD, &process_);
  ranks_ = MPI_COMM_WORLD;
  if (has_relay_) MPI_Comm_split(MPI_COMM_WORLD, is_relay() ? MPI_UNDEFINED : 0, 0, &ranks_);
  if (is_relay()) return;
  MPI_Comm_rank(ranks_, &rank_);
  MPI_Comm_size(ranks_, &size_);
  MPI_Comm machine = MPI_COMM_NULL;
  MPI_Comm_split_type(ranks_, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine);
  MPI_Comm_rank(machine, &seat_.index);
  MPI_Comm_size(machine, &local_size_);
  MPI_Comm_free(&machine);
  seat_.count = local_size_;
  if (!seats.empty()) seat_ = parse_seat(seats.at(process_));
  std::array<char, MPI_MAX_PROCESSOR_NAME> host{};
  int length = 0;
  MPI_Get_processor_name(host.data(), &length);
  name_ = fmt::format("Rank {}, on {}", rank_, host.data());
}

void Peers::send(int to, Kind kind, std::string_view message) const {
  MPI_Request request = start_sending(ranks_, to, kind, message);
  wait_for({&request, 1});
}

void Peers::send_to_others(Kind kind, std::string_view message) const {
  std::vector<MPI_Request> requests;
  for (int to = 0; to < size_; ++to) {
    if (to != rank_) requests.push_back(start_sending(ranks_, to, kind, message));
  }
  wait_for(requests);
}

std::string Peers::receive(int from, Kind kind) const {
  return receive_in(ranks_, from, kind, kind == Kind::kAdapter ? kForAdapters : Patience());
}

// The relay and rank 0 are the job's processes 0 and 1.
void Peers::send_relayed(std::string_view message) const {
  MPI_Request request = start_sending(MPI_COMM_WORLD, 1 - process_, Kind::kRelayed, message);
  wait_for({&request, 1});
}

std::string Peers::receive_relayed() const {
  return receive_in(MPI_COMM_WORLD, 1 - process_, Kind::kRelayed, kForRelayed);
}

void Peers::all_gather(float* values, int stride, std::span<const int> counts) const {
  std::vector<int> offsets(size_);
  for (int rank = 0; rank < size_; ++rank) offsets[rank] = as_message_count(product(rank, stride));
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Iallgatherv(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, values, counts.data(), offsets.data(),
                  MPI_FLOAT, ranks_, &request);
  wait_for({&request, 1});
}

}  // namespace graft
