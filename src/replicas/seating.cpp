#include "replicas/seating.h"

#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <fstream>
#include <sstream>

#include "graft/errors.h"

namespace graft {
namespace {

// Reads a line that has at least a name. Its settings are pairs, such as "slots = 2".
Host parse_host(std::string line) {
  std::ranges::replace(line, '=', ' ');
  std::istringstream words(line);
  Host host;
  words >> host.name;
  for (std::string key, value; words >> key >> value;) {
    if (key == "slots" || key == "cpu" || key == "count") {
      std::int16_t count = 0;
      if (!(std::istringstream(value) >> count) || count < 1) {
        throw OptionError(fmt::format("--hostfile gives {} {} slots. Give it from 1 to 32767.",
                                      host.name, value));
      }
      host.slots = count;
    } else if (key.find("max") == std::string::npos) {  // a limit on slots is for one job
      host.settings += fmt::format(" {}={}", key, value);
    }
  }
  return host;
}

// For each replica, its number of ranks on each host.
std::vector<std::vector<int>> deal_ranks(const std::vector<Host>& hosts, int num_replicas,
                                         int num_ranks) {
  std::vector<std::vector<int>> counts(num_replicas, std::vector<int>(hosts.size()));
  std::vector<std::int64_t> used(hosts.size());
  const auto slots = [&](std::size_t host) { return hosts[host].slots.value_or(num_ranks); };
  for (std::vector<int>& on_host : counts) {
    for (int num_left = num_ranks; num_left > 0;) {
      std::size_t emptiest = 0;
      for (std::size_t host = 1; host < hosts.size(); ++host) {
        if (used[host] * slots(emptiest) < used[emptiest] * slots(host)) emptiest = host;
      }
      const auto num_free = static_cast<int>(slots(emptiest) - used[emptiest] % slots(emptiest));
      const int count = std::min(num_left, num_free);
      on_host[emptiest] += count;
      used[emptiest] += count;
      num_left -= count;
    }
  }
  return counts;
}

}  // namespace

// Open MPI reads neither a byte-order mark nor Windows' line ends.
std::string read_hostfile(const std::filesystem::path& file) {
  std::ifstream in(file);
  std::string text;
  if (!std::getline(in, text, '\0')) {
    throw OptionError(fmt::format("--hostfile {}: {}. Give a file with one host in each line.",
                                  file.string(), in.eof() ? "it is empty" : std::strerror(errno)));
  }
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  std::erase(text, '\r');
  return text + '\n';
}

std::vector<Host> parse_hosts(const std::string& text) {
  std::vector<Host> hosts;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    line.erase(std::min(line.find('#'), line.size()));
    if (line.find_first_not_of(" \t") == std::string::npos) continue;
    Host host = parse_host(line);
    const auto same = std::ranges::find(hosts, host.name, &Host::name);
    if (same == hosts.end()) {
      hosts.push_back(std::move(host));
    } else {
      same->slots = same->slots.value_or(1) + host.slots.value_or(1);
    }
  }
  if (hosts.empty()) throw OptionError("--hostfile names no machine. Give one in each line.");
  return hosts;
}

std::vector<Seating> seat_replicas(const std::vector<Host>& hosts, int num_replicas,
                                   int num_ranks) {
  const auto counts = deal_ranks(hosts, num_replicas, num_ranks);
  std::vector<Seating> seatings(num_replicas);
  for (std::size_t host = 0; host < hosts.size(); ++host) {
    Seat next{0, 0};
    for (const std::vector<int>& on_host : counts) next.count += on_host[host];
    for (int replica = 0; replica < num_replicas; ++replica) {
      Seating& seating = seatings[replica];
      const int count = counts[replica][host];
      if (host == 0) seating.has_relay = count == 0;
      if (count > 0 && seating.seats.empty()) seating.machine = hosts[host].name;
      for (int rank = 0; rank < count; ++rank, ++next.index) seating.seats.push_back(next);
      if (hosts[host].name.empty() || (host > 0 && count == 0)) continue;
      seating.hostfile += fmt::format("{} slots={}{}\n", hosts[host].name, std::max(count, 1),
                                      hosts[host].settings);
    }
  }
  return seatings;
}

}  // namespace graft
