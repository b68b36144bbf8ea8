#include "replicas/start.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <future>
#include <utility>

#include "backend/cpu/instruction_sets.h"
#include "replicas/replica_set.h"

namespace graft {
namespace {

constexpr int kMostReplicas = 256;

// A machine takes a replica for each core, or more if its slots ask for them. The others are
// assumed to have as many cores as this one.
int count_room(const std::vector<Host>& hosts, int num_cores, int num_ranks) {
  int count = 0;
  for (const Host& host : hosts) {
    count =
        std::min(kMostReplicas, count + std::max(num_cores, host.slots.value_or(0) / num_ranks));
  }
  return count;
}

void require_same_bits(const EngineInfo& info, const EngineInfo& first) {
  if (info.fingerprint != first.fingerprint) {
    throw CheckpointError(
        "The model's folder holds another checkpoint than on the first replica. Copy it again.");
  }
  if (!cpu::round_alike(info.instruction_set, first.instruction_set)) {
    throw OptionError(fmt::format(
        "It runs the {} kernels, and the first replica the {} ones, which may round differently. "
        "Give every replica the same kind of GPU, or on CPUs pass --no-bf16-rounding.",
        info.instruction_set, first.instruction_set));
  }
}

std::string name_of(const Seating& seating) {
  return seating.machine.empty() ? "this machine" : seating.machine;
}

struct Attempt {
  Replicas replicas;
  std::vector<std::string> machines;  // of those
  std::vector<std::string> failures;  // of the others, each cause once
  bool may_lack_memory = true;
};

Attempt launch_all(const EngineOptions& options, const Digest& identity,
                   const std::vector<Seating>& seatings, const Launch& launch) {
  std::vector<std::future<Replica>> launches(seatings.size());
  for (std::size_t i = 0; i < seatings.size(); ++i) {
    launches[i] = std::async(std::launch::async, [&, i] {
      Replica replica;
      replica.core = launch(options, identity, seatings[i], *replica.outbox);
      return replica;
    });
  }
  Attempt attempt;
  for (std::size_t i = 0; i < seatings.size(); ++i) {
    try {
      Replica replica = launches[i].get();
      if (!attempt.replicas.empty()) {
        require_same_bits(replica.core->info(), attempt.replicas.front().core->info());
      }
      attempt.replicas.push_back(std::move(replica));
      attempt.machines.push_back(name_of(seatings[i]));
    } catch (const std::exception& error) {
      if (dynamic_cast<const CheckpointError*>(&error) != nullptr) attempt.may_lack_memory = false;
      const std::string failure = fmt::format("On {}: {}", name_of(seatings[i]), error.what());
      if (std::ranges::count(attempt.failures, failure) == 0) attempt.failures.push_back(failure);
    }
  }
  return attempt;
}

}  // namespace

StartedReplicas start_replicas(const EngineOptions& options, int num_cores, const Launch& launch,
                               Outbox& outbox) {
  const Digest identity = Digest::random();
  const int num_ranks = options.tensor_parallel_size;
  std::vector<std::string> causes;
  Attempt attempt;
  try {
    const std::vector<Host> hosts = options.hostfile.empty()
                                        ? std::vector<Host>(1)
                                        : parse_hosts(read_hostfile(options.hostfile));
    int count = std::min(options.data_parallel_size, count_room(hosts, num_cores, num_ranks));
    if (count < options.data_parallel_size) {
      causes.push_back(fmt::format(
          "Each needs a core, and there is room for {}. Add machines or slots with --hostfile.",
          count));
    }
    // If none starts, each may have had too small a share of the memory, so fewer are tried.
    std::string shortfall;
    for (; count > 1 && attempt.replicas.empty() && attempt.may_lack_memory;
         count = count > 4 ? (count + 1) / 2 : count - 1) {
      attempt = launch_all(options, identity, seat_replicas(hosts, count, num_ranks), launch);
      if (attempt.failures.empty()) break;
      shortfall = fmt::format("Of {} that were tried, {} started. {}", count,
                              attempt.replicas.size(), fmt::join(attempt.failures, " "));
    }
    if (!shortfall.empty()) causes.push_back(shortfall);
  } catch (const OptionError& error) {
    causes.emplace_back(error.what());
  }

  StartedReplicas started;
  const std::size_t count = attempt.replicas.size();
  if (!causes.empty()) {
    started.warnings.push_back(
        fmt::format("--data-parallel-size is {}, but only {}. {}", options.data_parallel_size,
                    count > 1 ? fmt::format("{} replicas run", count) : "one engine runs",
                    fmt::join(causes, " ")));
  }
  if (count < 2) return started;
  started.notes.push_back(fmt::format(
      "{} replicas serve the model, on {}. Threads and the KV cache are given for all together.",
      count, fmt::join(attempt.machines, ", ")));
  started.engine = make_replica_set(std::move(attempt.replicas), options, identity, outbox);
  return started;
}

}  // namespace graft
