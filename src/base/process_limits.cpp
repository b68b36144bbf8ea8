#include "base/process_limits.h"

#include <fmt/format.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <fstream>
#include <set>
#include <sstream>
#include <string_view>

#include "base/arithmetic.h"
#include "base/text.h"

namespace graft {
namespace {

namespace fs = std::filesystem;

// The number at the start of a file. Nothing for "max", a negative number or a missing file.
std::optional<std::size_t> read_number(const fs::path& file) {
  std::int64_t value = 0;
  if (!(std::ifstream(file) >> value) || value < 0) return std::nullopt;
  return static_cast<std::size_t>(value);
}

// The number after `key` in a file of "key number" lines.
std::optional<std::size_t> read_entry(const fs::path& file, std::string_view key) {
  std::ifstream lines(file);
  for (std::string line; std::getline(lines, line);) {
    std::string name;
    std::size_t value = 0;
    if (std::istringstream(line) >> name >> value && name == key) return value;
  }
  return std::nullopt;
}

bool lists(std::string_view comma_separated, std::string_view item) {
  return fmt::format(",{},", comma_separated).find(fmt::format(",{},", item)) != std::string::npos;
}

// This process's cgroup for a version 1 controller, or for version 2 if `controller` is empty.
std::optional<fs::path> own_cgroup(const fs::path& root, std::string_view controller) {
  std::ifstream lines(root / "proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(lines, id, ':') &&
                                          std::getline(lines, controllers, ':') &&
                                          std::getline(lines, path);) {
    if (lists(controllers, controller)) return path;
  }
  return std::nullopt;
}

// The folders of every visible cgroup that limits this process: its own and its parents'.
std::vector<fs::path> cgroup_folders(const fs::path& root, std::string_view controller) {
  std::vector<fs::path> folders;
  std::ifstream mounts(root / "proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    const std::size_t separator = line.find(" - ");
    if (separator == std::string::npos) continue;
    std::string unused, mount_root, mount_point, type, options;
    std::istringstream(line) >> unused >> unused >> unused >> mount_root >> mount_point;
    std::istringstream(line.substr(separator + 3)) >> type >> unused >> options;
    if (type != "cgroup2" && !(type == "cgroup" && lists(options, controller))) continue;

    folders.push_back(root / fs::path(mount_point).relative_path());
    const auto own = own_cgroup(root, type == "cgroup2" ? "" : controller);
    for (const fs::path& part : own.value_or(mount_root).lexically_relative(mount_root)) {
      if (part == "." || part == "..") break;
      folders.push_back(folders.back() / part);
    }
  }
  return folders;
}

std::optional<double> cpu_quota_of(const fs::path& cgroup) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(cgroup / "cpu.max") >> quota >> period)) {
    quota = static_cast<double>(read_number(cgroup / "cpu.cfs_quota_us").value_or(0));
    period = static_cast<double>(read_number(cgroup / "cpu.cfs_period_us").value_or(0));
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return quota / period;
}

void lower_memory_limit(std::size_t limit, std::size_t used, ProcessLimits& limits) {
  limits.memory_limit_bytes = std::min(limits.memory_limit_bytes, limit);
  limits.memory_available_bytes =
      std::min(limits.memory_available_bytes, limit - std::min(limit, used));
}

void apply_memory_limit(const fs::path& cgroup, ProcessLimits& limits) {
  // The page cache counts towards a cgroup's usage too, but is reclaimable, so it is left out.
  const std::size_t used =
      read_entry(cgroup / "memory.stat", "anon")
          .value_or(read_entry(cgroup / "memory.stat", "total_rss").value_or(0));
  for (const char* file : {"memory.max", "memory.high", "memory.limit_in_bytes"}) {
    if (const auto limit = read_number(cgroup / file)) lower_memory_limit(*limit, used, limits);
  }
}

// `name` is a row of /proc/self/limits, and `usage` the field of /proc/self/status that it limits.
void apply_ulimit(const fs::path& root, std::string_view name, std::string_view usage,
                  ProcessLimits& limits) {
  std::ifstream lines(root / "proc/self/limits");
  for (std::string line; std::getline(lines, line);) {
    std::size_t limit = 0;
    if (!line.starts_with(name) || !(std::istringstream(line.substr(name.size())) >> limit))
      continue;
    const std::size_t used = read_entry(root / "proc/self/status", usage).value_or(0) * 1024;
    lower_memory_limit(limit, used, limits);
  }
}

int count_cores(const fs::path& root, const std::vector<int>& cpus) {
  std::set<std::size_t> first_siblings;
  for (const int cpu : cpus) {
    const auto file =
        fmt::format("sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu);
    first_siblings.insert(read_number(root / file).value_or(cpu));
  }
  return std::max(1, static_cast<int>(first_siblings.size()));
}

}  // namespace

int ProcessLimits::num_compute_threads() const {
  if (!cpu_quota || *cpu_quota >= num_cores) return num_cores;
  return std::max(1, static_cast<int>(*cpu_quota));
}

std::string ProcessLimits::describe() const {
  return fmt::format("This process may use {} cores{} and {} of memory, of which {} is free.",
                     num_cores,
                     cpu_quota ? fmt::format(" with a quota of {:g} CPUs", *cpu_quota) : "",
                     format_bytes(memory_limit_bytes), format_bytes(memory_available_bytes));
}

std::vector<int> allowed_cpus() {
  std::array<cpu_set_t, 8> mask{};
  std::vector<int> cpus;
  if (sched_getaffinity(0, sizeof mask, mask.data()) != 0) return {0};
  for (int cpu = 0; cpu < static_cast<int>(mask.size()) * CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof mask, mask.data())) cpus.push_back(cpu);
  }
  return cpus;
}

ProcessLimits probe_process_limits(const fs::path& root, const std::vector<int>& cpus) {
  ProcessLimits limits;
  limits.num_cores = count_cores(root, cpus);
  for (const fs::path& cgroup : cgroup_folders(root, "cpu")) {
    if (const auto quota = cpu_quota_of(cgroup)) {
      limits.cpu_quota = std::min(*quota, limits.cpu_quota.value_or(*quota));
    }
  }

  const std::size_t physical_kib = product(sysconf(_SC_PHYS_PAGES), getpagesize()) / 1024;
  const std::size_t total_kib =
      read_entry(root / "proc/meminfo", "MemTotal:").value_or(physical_kib);
  limits.memory_limit_bytes = total_kib * 1024;
  limits.memory_available_bytes =
      read_entry(root / "proc/meminfo", "MemAvailable:").value_or(total_kib) * 1024;
  for (const fs::path& cgroup : cgroup_folders(root, "memory")) apply_memory_limit(cgroup, limits);
  apply_ulimit(root, "Max address space", "VmSize:", limits);
  apply_ulimit(root, "Max data size", "VmData:", limits);
  return limits;
}

}  // namespace graft
