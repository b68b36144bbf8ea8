#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

// Decides which machine, and which part of it, each rank of each replica gets. Replicas are
// separate MPI jobs, which cannot learn that from each other.

namespace graft {

// A machine of Open MPI's host file.
struct Host {
  std::string name;          // empty for this machine, where there is no file
  std::optional<int> slots;  // unset: it has room for one replica
  std::string settings;      // the line's other words, such as " port=2222"
};

// The file's text as Open MPI can read it. Throws OptionError.
std::string read_hostfile(const std::filesystem::path& file);
// In the file's order. Lines that name the same machine add up.
std::vector<Host> parse_hosts(const std::string& text);

// A rank takes share `index` of `count` equal shares of its machine's cores and memory, and the GPU
// of that index.
struct Seat {
  int index = 0;
  int count = 1;

  bool operator==(const Seat&) const = default;
};

struct Seating {
  // The job's own host file, with a slot for each of its processes. Empty: all run here.
  std::string hostfile;
  // If it has no rank on the first machine, one more process runs there, before the ranks. It
  // relays between them and the front end.
  bool has_relay = false;
  std::vector<Seat> seats;  // of its ranks, in order
  std::string machine;      // the name of its first rank's
};

// Each replica begins on the machine that is least full, and spreads to others only when that has
// no free slot. Once all are full, each slot is used again.
std::vector<Seating> seat_replicas(const std::vector<Host>& hosts, int num_replicas, int num_ranks);

}  // namespace graft
