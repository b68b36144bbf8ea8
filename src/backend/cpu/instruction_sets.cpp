#include "backend/cpu/instruction_sets.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cstdlib>

#include "base/text.h"
#include "graft/errors.h"

namespace graft::cpu {

namespace portable {
extern const KernelTable kKernels;
}
namespace avx2 {
extern const KernelTable kKernels;
}
namespace skylake {
extern const KernelTable kKernels;
}
namespace avx512 {
extern const KernelTable kKernels;
}
namespace avx512_bf16 {
extern const KernelTable kKernels;
}

std::vector<const KernelTable*> supported_kernels() {
  std::vector<const KernelTable*> tables;
#ifdef __x86_64__
  // Every CPU with AVX2 and FMA also has F16C.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_skylake = has_avx2 && __builtin_cpu_supports("avx512f") &&
                           __builtin_cpu_supports("avx512bw") &&
                           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_avx512 = has_skylake && __builtin_cpu_supports("avx512vnni");
  if (has_avx512 && __builtin_cpu_supports("avx512bf16")) tables.push_back(&avx512_bf16::kKernels);
  if (has_avx512) tables.push_back(&avx512::kKernels);
  if (has_skylake) tables.push_back(&skylake::kKernels);
  if (has_avx2) tables.push_back(&avx2::kKernels);
#endif
  tables.push_back(&portable::kKernels);
  return tables;
}

const KernelTable& choose_kernels(std::string_view name) {
  const char* from_environment = name.empty() ? std::getenv("GRAFT_ISA") : nullptr;
  if (from_environment != nullptr) name = from_environment;
  std::vector<std::string_view> names;
  for (const KernelTable* table : supported_kernels()) {
    if (name.empty() || to_lower(name) == table->name) return *table;
    names.emplace_back(table->name);
  }
  throw OptionError(
      fmt::format("{} is '{}', but the instruction sets that this CPU can run are: {}.",
                  from_environment != nullptr ? "GRAFT_ISA" : "instruction_set", printable(name),
                  fmt::join(names, ", ")));
}

}  // namespace graft::cpu
