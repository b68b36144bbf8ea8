#include "ranks/program/placement.h"

#include <hwloc.h>

#include <cstdlib>
#include <vector>

namespace graft {
namespace {

// An unbound rank is slower but correct, so failures are ignored.
void bind_to_share(int index, int count) {
  // Disable the hwloc plug-ins that probe displays and GPUs.
  setenv("HWLOC_COMPONENTS", "-gl,-opencl", 0);
  hwloc_topology_t topology = nullptr;
  if (hwloc_topology_init(&topology) != 0) return;
  hwloc_topology_set_flags(
      topology, HWLOC_TOPOLOGY_FLAG_IS_THISSYSTEM | HWLOC_TOPOLOGY_FLAG_RESTRICT_TO_CPUBINDING);
  if (hwloc_topology_load(topology) == 0) {
    std::vector<hwloc_cpuset_t> shares(count);
    hwloc_obj_t root = hwloc_get_root_obj(topology);
    const int core_depth = hwloc_get_type_or_below_depth(topology, HWLOC_OBJ_CORE);
    if (hwloc_distrib(topology, &root, 1, shares.data(), count, core_depth, 0) == 0) {
      hwloc_set_cpubind(topology, shares[index], HWLOC_CPUBIND_PROCESS);
    }
    for (hwloc_cpuset_t share : shares) hwloc_bitmap_free(share);
  }
  hwloc_topology_destroy(topology);
}

}  // namespace

ProcessLimits take_share_of_machine(const Peers& peers) {
  const auto [index, count] = peers.seat();
  bind_to_share(index, count);
  ProcessLimits limits = probe_process_limits();
  if (limits.cpu_quota) *limits.cpu_quota /= count;
  limits.memory_limit_bytes /= count;
  limits.memory_available_bytes /= count;
  return limits;
}

}  // namespace graft
