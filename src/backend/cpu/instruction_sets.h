#pragma once

#include <string_view>
#include <vector>

#include "backend/cpu/kernel_table.h"

namespace graft::cpu {

// The kernels of this build that a CPU can run, best first, given its features as /proc/cpuinfo
// names them. The last are the portable ones.
std::vector<const KernelTable*> kernels_for(const std::vector<std::string_view>& features);

// The same for this CPU.
std::vector<const KernelTable*> supported_kernels();

// The kernels called `name`; if that is empty, those that GRAFT_ISA names; and otherwise the best.
// Throws OptionError if there are none by that name that this CPU can run.
const KernelTable& choose_kernels(std::string_view name);

}  // namespace graft::cpu
