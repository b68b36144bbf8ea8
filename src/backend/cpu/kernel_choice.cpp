#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>

#include "backend/cpu/instruction_sets.h"
#include "backend/cpu/self_test.h"
#include "base/text.h"
#include "graft/errors.h"

namespace graft::cpu {
namespace {

// The other sets have been tested only under emulation.
bool has_met_hardware(const KernelTable* table) {
  const std::string_view name = table->name;
  return name == "portable" || name == "avx2" || name == "skylake" || name == "avx512";
}

std::size_t index_of_set(std::string_view name, std::span<const KernelTable* const> supported) {
  const char* from_environment = name.empty() ? std::getenv("GRAFT_ISA") : nullptr;
  if (from_environment != nullptr) name = from_environment;
  std::vector<std::string_view> names;
  for (const KernelTable* table : supported) {
    if (name.empty() || to_lower(name) == table->name) return names.size();
    names.emplace_back(table->name);
  }
  throw OptionError(
      fmt::format("{} is '{}', but the instruction sets that this CPU can run are: {}.",
                  from_environment != nullptr ? "GRAFT_ISA" : "instruction_set", printable(name),
                  fmt::join(names, ", ")));
}

}  // namespace

const KernelTable& choose_kernels(std::string_view name, bool allows_bf16_dot,
                                  std::vector<std::string>* warnings,
                                  std::span<const KernelTable* const> supported) {
  const auto candidates = supported.subspan(index_of_set(name, supported));
  const KernelTable& trusted = **std::ranges::find_if(candidates, has_met_hardware);
  for (const KernelTable* table : candidates) {
    if (table == &trusted) break;
    if (table->has_bf16_dot && !allows_bf16_dot) continue;
    if (passes_self_test(*table, trusted)) return *table;
    if (warnings == nullptr) continue;
    warnings->push_back(
        fmt::format("The {} kernels are not used, because they disagree with the {} ones on this "
                    "CPU. Answers are not affected. Please report this, with the CPU's model.",
                    table->name, trusted.name));
  }
  return trusted;
}

bool round_alike(std::string_view name, std::string_view other_name) {
  // Another machine's set need not be in this build.
  constexpr std::string_view kAlike[] = {"portable", "avx2",     "avx_vnni",     "skylake",
                                         "avx512",   "amx_int8", "neon_dotprod", "neon_i8mm"};
  return name == other_name ||
         (std::ranges::count(kAlike, name) > 0 && std::ranges::count(kAlike, other_name) > 0);
}

}  // namespace graft::cpu
