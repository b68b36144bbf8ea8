#pragma once

#include <mpi.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "replicas/seating.h"

namespace graft {

// Converts a count to MPI's int, or throws std::length_error with the remedy.
int as_message_count(std::size_t count);

// This process among the ranks of its job. All of graft's use of MPI is here. A failure of MPI ends
// the job. Waiting starts by spinning, and sleeps for longer the longer it has lasted.
class Peers {
 public:
  // Messages of one kind from one rank arrive in order. One thread receives each kind.
  enum class Kind : std::uint8_t { kStep, kAdapter, kReport, kRelayed };

  // `seats` are the program's arguments after the socket.
  explicit Peers(const std::vector<std::string>& seats);

  // A relay is not one of the ranks. It can only exchange messages with rank 0, through the two
  // methods below, which rank 0 calls too.
  [[nodiscard]] bool is_relay() const { return has_relay_ && process_ == 0; }
  [[nodiscard]] bool has_relay() const { return has_relay_; }
  void send_relayed(std::string_view message) const;
  [[nodiscard]] std::string receive_relayed() const;

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  // The number of this job's ranks on this machine.
  [[nodiscard]] int local_size() const { return local_size_; }
  // Among all ranks on this machine, those of other replicas too.
  [[nodiscard]] const Seat& seat() const { return seat_; }
  // Such as "Rank 2, on node-b".
  [[nodiscard]] const std::string& name() const { return name_; }

  void send(int to, Kind kind, std::string_view message) const;
  void send_to_others(Kind kind, std::string_view message) const;
  [[nodiscard]] std::string receive(int from, Kind kind) const;

  // Each rank's part has counts[rank] floats, and starts at values + rank * stride. This rank's
  // part must be filled on entry, and all parts are on return.
  void all_gather(float* values, int stride, std::span<const int> counts) const;

 private:
  int process_ = 0;  // among all of the job's
  bool has_relay_ = false;
  MPI_Comm ranks_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 0;
  int local_size_ = 0;
  Seat seat_;
  std::string name_;
};

}  // namespace graft
