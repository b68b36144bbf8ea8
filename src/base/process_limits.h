#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace graft {

// What this process may really use, as opposed to what the host has.
struct ProcessLimits {
  int num_cores = 1;                // physical cores in the affinity mask
  std::optional<double> cpu_quota;  // in CPUs, the tightest of the cgroup and its parents
  std::size_t memory_limit_bytes = 0;
  // What can still be allocated without swapping or meeting the limit.
  std::size_t memory_available_bytes = 0;

  // One thread per physical core, capped by the CPU quota.
  [[nodiscard]] int num_compute_threads() const;
  [[nodiscard]] std::string describe() const;
};

// The CPUs that the calling thread may run on.
std::vector<int> allowed_cpus();

// Reads /proc and /sys under `root`, for cgroups of version 1 and 2, and `ulimit -v` and `-d`.
ProcessLimits probe_process_limits(const std::filesystem::path& root = "/",
                                   const std::vector<int>& cpus = allowed_cpus());

}  // namespace graft
