#include "backend/cpu/instruction_sets.h"

#include <gmock/gmock.h>

#include <cstdlib>
#include <fstream>
#include <iterator>
#include <sstream>

namespace graft::test {
namespace {

std::vector<std::string> words_of(const std::string& text) {
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

std::vector<std::string> names_of(const std::vector<const cpu::KernelTable*>& tables) {
  std::vector<std::string> names(tables.size());
  std::ranges::transform(tables, names.begin(), &cpu::KernelTable::name);
  return names;
}

std::vector<std::string> sets_for(const std::string& features) {
  const std::vector<std::string> words = words_of(features);
  return names_of(cpu::kernels_for({words.begin(), words.end()}));
}

TEST(InstructionSets, EachCpuGetsTheSetsThatItCanRunBestFirst) {
  const std::string haswell = "avx2 fma f16c ";
  const std::string skylake = haswell + "avx512f avx512bw avx512dq avx512vl ";
  const std::string sapphire_rapids = skylake + "avx512_vnni avx512_bf16 avx_vnni ";
  const std::vector<std::pair<std::string, std::string>> cpus = {
      {"", "portable"},
      {"fma f16c", "portable"},
      {"avx2 fma avx_vnni", "portable"},
      {haswell, "avx2 portable"},
      {haswell + "avx512f", "avx2 portable"},
      {haswell + "avx_vnni", "avx_vnni avx2 portable"},
      {skylake, "skylake avx2 portable"},
      {skylake + "avx512_vnni", "avx512 skylake avx2 portable"},
      {sapphire_rapids, "avx512_bf16 avx512 skylake avx_vnni avx2 portable"},
      {"asimd", "portable"},
      {"asimd asimddp", "neon_dotprod portable"},
  };
  const std::vector<std::string> built = sets_for(sapphire_rapids + "asimddp");
  for (const auto& [features, sets] : cpus) {
    std::vector<std::string> expected = words_of(sets);
    std::erase_if(expected, [&](const auto& set) { return std::ranges::count(built, set) == 0; });
    EXPECT_EQ(sets_for(features), expected) << features;
  }
}

TEST(InstructionSets, DetectionAgreesWithTheSystem) {
  const std::vector<std::string> detected = names_of(cpu::supported_kernels());
  // Under an emulator, /proc/cpuinfo may describe the real CPU.
  if (const char* emulated = std::getenv("GRAFT_EMULATED_SET")) {
    EXPECT_EQ(detected.front(), emulated);
    return;
  }
  std::ostringstream cpuinfo;
  cpuinfo << std::ifstream("/proc/cpuinfo").rdbuf();
  EXPECT_EQ(detected, sets_for(cpuinfo.str()));
}

}  // namespace
}  // namespace graft::test
