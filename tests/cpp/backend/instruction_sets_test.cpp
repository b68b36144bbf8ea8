#include "backend/cpu/instruction_sets.h"

#include <gmock/gmock.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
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

bool may_use_tiles() {
  std::uint64_t supported = 0;
#ifdef __x86_64__
  syscall(SYS_arch_prctl, 0x1021, &supported);  // ARCH_GET_XCOMP_SUPP
#endif
  return (supported >> 18 & 1) != 0;
}

TEST(InstructionSets, EachCpuGetsTheSetsThatItCanRunBestFirst) {
  const std::string haswell = "avx2 fma f16c ";
  const std::string skylake = haswell + "avx512f avx512bw avx512dq avx512vl ";
  const std::string zen5 = skylake + "avx512_vnni avx512_bf16 avx_vnni ";
  const std::string sapphire_rapids = zen5 + "amx_int8 amx_bf16 ";
  const std::vector<std::pair<std::string, std::string>> cpus = {
      {"", "portable"},
      {"fma f16c", "portable"},
      {"avx2 fma avx_vnni", "portable"},
      {haswell, "avx2 portable"},
      {haswell + "avx512f", "avx2 portable"},
      {haswell + "avx_vnni", "avx_vnni avx2 portable"},
      {skylake, "skylake avx2 portable"},
      {skylake + "avx512_vnni", "avx512 skylake avx2 portable"},
      {zen5, "avx512_bf16 avx512 skylake avx_vnni avx2 portable"},
      {sapphire_rapids, "amx_bf16 amx_int8 avx512_bf16 avx512 skylake avx_vnni avx2 portable"},
      {haswell + "amx_int8 amx_bf16", "avx2 portable"},
      {"asimd", "portable"},
      {"asimd asimddp", "neon_dotprod portable"},
      {"asimd asimddp i8mm", "neon_i8mm neon_dotprod portable"},
  };
  const std::vector<std::string> built = sets_for(sapphire_rapids + "asimddp i8mm");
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
  std::vector<std::string> expected = sets_for(cpuinfo.str());
  // A sandbox may list AMX and yet refuse it.
  if (!may_use_tiles()) {
    std::erase_if(expected, [](const std::string& set) { return set.starts_with("amx"); });
  }
  EXPECT_EQ(detected, expected);
}

// Copies of the portable set, under the names of others.
class KernelChoice : public ::testing::Test {
 protected:
  KernelChoice() {
    bf16_.name = "amx_bf16";
    int8_.name = "amx_int8";
  }

  std::string choose(std::string_view name, bool allows_bf16_dot) {
    const std::array<const cpu::KernelTable*, 3> sets = {&bf16_, &int8_, &portable_};
    return cpu::choose_kernels(name, allows_bf16_dot, &warnings_, sets).name;
  }

  const cpu::KernelTable& portable_ = *cpu::supported_kernels().back();
  cpu::KernelTable bf16_ = portable_;
  cpu::KernelTable int8_ = portable_;
  std::vector<std::string> warnings_;
};

TEST_F(KernelChoice, ASetThatFailsItsSelfTestGivesWayWithAWarning) {
  EXPECT_EQ(choose("amx_bf16", true), "amx_bf16");
  EXPECT_THAT(warnings_, ::testing::IsEmpty());
  for (const auto kernel : {&cpu::KernelTable::int8_matmul, &cpu::KernelTable::block_matmul,
                            &cpu::KernelTable::int16_matmul, &cpu::KernelTable::float_matmul}) {
    warnings_.clear();
    bf16_.*kernel = [](const cpu::MatmulTask& /*task*/) {};
    EXPECT_EQ(choose("amx_bf16", true), "amx_int8");
    EXPECT_THAT(warnings_,
                ::testing::ElementsAre(::testing::HasSubstr("amx_bf16 kernels are not")));
    bf16_.*kernel = portable_.*kernel;
  }
}

TEST_F(KernelChoice, AFaultThatTwoNewSetsShareStopsBoth) {
  bf16_.int8_matmul = int8_.int8_matmul = [](const cpu::MatmulTask& /*task*/) {};
  EXPECT_EQ(choose("amx_bf16", true), "portable");
  EXPECT_EQ(warnings_.size(), 2);
}

TEST_F(KernelChoice, WithoutBf16RoundingTheNextSetIsTaken) {
  bf16_.has_bf16_dot = true;
  EXPECT_EQ(choose("amx_bf16", false), "amx_int8");
  EXPECT_THAT(warnings_, ::testing::IsEmpty());
}

TEST(InstructionSets, OnlyThoseWithABf16DotProductRoundDifferently) {
  for (const cpu::KernelTable* kernels : cpu::kernels_for(
           {"avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni",
            "avx512_bf16", "avx_vnni", "amx_int8", "amx_bf16", "asimddp", "i8mm"})) {
    EXPECT_TRUE(cpu::round_alike(kernels->name, kernels->name));
    EXPECT_EQ(cpu::round_alike(kernels->name, "portable"), !kernels->has_bf16_dot) << kernels->name;
  }
}

}  // namespace
}  // namespace graft::test
