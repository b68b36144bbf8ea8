#pragma once

#include <string_view>
#include <vector>

#include "backend/cpu/kernel_table.h"

namespace graft::cpu {

// The kernel sets of this build that a CPU can run, best first, given its features as /proc/cpuinfo
// names them. The portable set is always last.
std::vector<const KernelTable*> kernels_for(const std::vector<std::string_view>& features);

// The same for this CPU.
std::vector<const KernelTable*> supported_kernels();

// The kernel set called `name`. If `name` is empty, the set that GRAFT_ISA names, else the best.
// Throws OptionError if this CPU can run no set of that name.
const KernelTable& choose_kernels(std::string_view name);

}  // namespace graft::cpu
