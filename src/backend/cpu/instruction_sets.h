#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "backend/cpu/kernel_table.h"

namespace graft::cpu {

// The kernel sets of this build that a CPU can run, best first, given its features as /proc/cpuinfo
// names them. The portable set is always last.
std::vector<const KernelTable*> kernels_for(const std::vector<std::string_view>& features);

// The same for this CPU. It asks Linux to let the process use AMX.
std::vector<const KernelTable*> supported_kernels();

// The set of `supported` called `name`. If `name` is empty, the set that GRAFT_ISA names, else the
// first. Throws OptionError if there is none of that name.
//
// A later set takes its place if it has a BF16 dot product that is not allowed, or if it fails its
// self-test. The second adds to `warnings`.
const KernelTable& choose_kernels(
    std::string_view name, bool allows_bf16_dot = true,
    std::vector<std::string>* warnings = nullptr,
    std::span<const KernelTable* const> supported = supported_kernels());

// Whether the backends with these names, of any kind, give the same bits.
bool round_alike(std::string_view name, std::string_view other_name);

}  // namespace graft::cpu
