#include "backend/cpu/instruction_sets.h"

#include <algorithm>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace graft::cpu {

#define GRAFT_DECLARE(set)      \
  namespace set {               \
  const KernelTable& kernels(); \
  }
GRAFT_DECLARE(portable)
GRAFT_DECLARE(avx2)
GRAFT_DECLARE(avx_vnni)
GRAFT_DECLARE(skylake)
GRAFT_DECLARE(avx512)
GRAFT_DECLARE(avx512_bf16)
GRAFT_DECLARE(amx_int8)
GRAFT_DECLARE(amx_bf16)
GRAFT_DECLARE(neon_dotprod)
GRAFT_DECLARE(neon_i8mm)
#undef GRAFT_DECLARE

namespace {

// GRAFT_KERNEL_SETS lists this build's kernel sets, with a comma before and after each name.
constexpr bool is_built(std::string_view between_commas) {
  return std::string_view(GRAFT_KERNEL_SETS).find(between_commas) != std::string_view::npos;
}

#if defined(__x86_64__)
// Linux saves AMX's registers only for a process that asks, and refuses before version 5.16. The
// permission covers every thread.
bool request_tile_registers() {
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

// Reports only the features that kernels_for() tests.
std::vector<std::string_view> features_of_this_cpu() {
  std::vector<std::string_view> features;
  [[maybe_unused]] const auto note = [&](std::string_view name, bool is_present) {
    if (is_present) features.push_back(name);
  };
#if defined(__x86_64__)
  // __builtin_cpu_supports also checks that the OS saves the registers, but some compilers'
  // versions lack F16C and AVX-VNNI. CPUID is enough for those: they use AVX2's registers.
  note("avx2", __builtin_cpu_supports("avx2"));
  note("fma", __builtin_cpu_supports("fma"));
  note("avx512f", __builtin_cpu_supports("avx512f"));
  note("avx512bw", __builtin_cpu_supports("avx512bw"));
  note("avx512dq", __builtin_cpu_supports("avx512dq"));
  note("avx512vl", __builtin_cpu_supports("avx512vl"));
  note("avx512_vnni", __builtin_cpu_supports("avx512vnni"));
  note("avx512_bf16", __builtin_cpu_supports("avx512bf16"));
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  note("f16c", __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C));
  note("avx_vnni", __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & bit_AVXVNNI));
  // GCC and Clang name these bits differently.
  constexpr unsigned kAmxBf16 = 1U << 22, kAmxTile = 1U << 24, kAmxInt8 = 1U << 25;
  if (__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kAmxTile) &&
      request_tile_registers()) {
    note("amx_int8", edx & kAmxInt8);
    note("amx_bf16", edx & kAmxBf16);
  }
#elif defined(__aarch64__)
  note("asimddp", getauxval(AT_HWCAP) & HWCAP_ASIMDDP);
  note("i8mm", getauxval(AT_HWCAP2) & HWCAP2_I8MM);
#endif
  return features;
}

}  // namespace

std::vector<const KernelTable*> kernels_for(const std::vector<std::string_view>& features) {
  const auto has = [&](auto... names) {
    return ((std::ranges::count(features, names) > 0) && ...);
  };
  const bool has_avx2 = has("avx2", "fma", "f16c");
  const bool has_skylake = has_avx2 && has("avx512f", "avx512bw", "avx512dq", "avx512vl");
  const bool has_avx512 = has_skylake && has("avx512_vnni");

  std::vector<const KernelTable*> tables;
#define GRAFT_OFFER(set, can_run)                   \
  if constexpr (is_built("," #set ",")) {           \
    if (can_run) tables.push_back(&set::kernels()); \
  }
  GRAFT_OFFER(amx_bf16, has_avx512 && has("amx_int8", "amx_bf16"))
  GRAFT_OFFER(amx_int8, has_avx512 && has("amx_int8"))
  GRAFT_OFFER(avx512_bf16, has_avx512 && has("avx512_bf16"))
  GRAFT_OFFER(avx512, has_avx512)
  GRAFT_OFFER(skylake, has_skylake)
  GRAFT_OFFER(avx_vnni, has_avx2 && has("avx_vnni"))
  GRAFT_OFFER(avx2, has_avx2)
  GRAFT_OFFER(neon_i8mm, has("asimddp", "i8mm"))
  GRAFT_OFFER(neon_dotprod, has("asimddp"))
#undef GRAFT_OFFER
  tables.push_back(&portable::kernels());
  return tables;
}

std::vector<const KernelTable*> supported_kernels() { return kernels_for(features_of_this_cpu()); }

}  // namespace graft::cpu
