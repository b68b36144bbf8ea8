// Each check must catch a planted fault, and pass the same kernel without it.
#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>

#include "counters.h"
#include "tests/gpu.h"
#include "tests/hopper_faults.h"

namespace graft::sim {
namespace {

using testing::ContainsRegex;
using testing::Each;
using testing::HasSubstr;

constexpr unsigned kCount = 64;
constexpr Shape kTwoWarps{.threads = kCount};

std::vector<float> ramp(size_t count) {
  std::vector<float> values(count);
  std::iota(values.begin(), values.end(), 0.0F);
  return values;
}

struct Planted {
  const char* kernel;
  CUresult result;
  const char* cause;
};

class PlantedFault : public testing::TestWithParam<Planted> {};

// Several seeds, since a check must not depend on which warp runs first.
TEST_P(PlantedFault, IsNamedAndOtherwiseAbsent) {
  for (const char* seed : {"0", "1", "2", "3"}) {
    const Gpu gpu({{"GRAFT_SIM_SEED", seed}, {"GRAFT_SIM_MAX_BRANCHES", "1000"}});
    CUfunction kernel = load_kernel(fatbin("planted"), GetParam().kernel);
    const std::vector<float> values = ramp(kCount);
    const CUdeviceptr in = upload(values);
    const CUdeviceptr out = allocate(kCount * sizeof(float));
    check(run(kernel, kTwoWarps, in, out, 0));
    EXPECT_EQ(download<float>(out, kCount), std::vector(values.rbegin(), values.rend()));

    EXPECT_EQ(run(kernel, kTwoWarps, in, out, 1), GetParam().result);
    EXPECT_THAT(graft_sim_last_fault(), HasSubstr(GetParam().cause));
    EXPECT_THAT(graft_sim_last_fault(), HasSubstr(GetParam().kernel));
    EXPECT_THAT(graft_sim_last_fault(), ContainsRegex("planted.cu:[0-9]+"));
  }
}

INSTANTIATE_TEST_SUITE_P(
    In, PlantedFault,
    testing::Values(
        Planted{"read_after_write", CUDA_ERROR_LAUNCH_FAILED, "no barrier lies between"},
        Planted{"write_after_read", CUDA_ERROR_LAUNCH_FAILED, "no barrier lies between"},
        Planted{"write_after_write", CUDA_ERROR_LAUNCH_FAILED, "race with a write by warp"},
        Planted{"read_after_atomic", CUDA_ERROR_LAUNCH_FAILED, "race with an atomic"},
        Planted{"exchange_within_warp", CUDA_ERROR_LAUNCH_FAILED, "no __syncwarp()"},
        Planted{"short_wait", CUDA_ERROR_LAUNCH_FAILED, "before the cp.async"},
        Planted{"barrier_before_wait", CUDA_ERROR_LAUNCH_FAILED, "before the cp.async"},
        Planted{"global_exchange", CUDA_ERROR_LAUNCH_FAILED, "another warp of the block"},
        Planted{"global_overwrite", CUDA_ERROR_LAUNCH_FAILED, "write of a different value"},
        Planted{"stray_global", CUDA_ERROR_ILLEGAL_ADDRESS, "offset 256 of an allocation of 256"},
        Planted{"stray_shared", CUDA_ERROR_ILLEGAL_ADDRESS, "thread (63, 0, 0)"},
        Planted{"stray_local", CUDA_ERROR_ILLEGAL_ADDRESS, "offset -4 of 256 bytes"},
        Planted{"misaligned", CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned"},
        Planted{"divergent_barrier", CUDA_ERROR_LAUNCH_FAILED, "deadlock"},
        Planted{"wrong_members", CUDA_ERROR_ILLEGAL_INSTRUCTION, "member mask"},
        Planted{"endless_wait", CUDA_ERROR_LAUNCH_TIMEOUT, "endless"},
        Planted{"trapping", CUDA_ERROR_LAUNCH_FAILED, "trap"},
        Planted{"asserting", CUDA_ERROR_ASSERT, "assertion"}),
    [](const auto& test) { return test.param.kernel; });

TEST(Checks, BlocksHandOverThroughAFenceAndCoherentLoads) {
  for (const auto& [fences, uses_read_only_cache, cause] :
       {std::tuple{false, false, "no __threadfence()"},
        std::tuple{true, true, "read-only cache"}}) {
    const Gpu gpu;
    CUfunction kernel = load_kernel(fatbin("planted"), "last_block_adds");
    const Shape shape{.blocks = 4, .threads = 1};
    const CUdeviceptr parts = allocate(5 * sizeof(int));
    check(run(kernel, shape, parts, upload(std::vector{0}), true, false));
    EXPECT_EQ(download<int>(parts, 5).back(), 10);
    EXPECT_EQ(run(kernel, shape, parts, upload(std::vector{0}), fences, uses_read_only_cache),
              CUDA_ERROR_LAUNCH_FAILED);
    EXPECT_THAT(graft_sim_last_fault(), HasSubstr(cause));
  }
}

TEST(Checks, OfRacesCanBeTurnedOff) {
  const Gpu gpu({std::pair{"GRAFT_SIM_RACES", "0"}});
  EXPECT_EQ(run(load_kernel(fatbin("planted"), "read_after_write"), kTwoWarps, upload(ramp(kCount)),
                allocate(kCount * sizeof(float)), 1),
            CUDA_SUCCESS);
}

TEST(Checks, UnwrittenMemoryHoldsNans) {
  const Gpu gpu;
  const CUdeviceptr out = allocate(3 * kCount * sizeof(float));
  // Small and large allocations are filled in different ways.
  for (const size_t size_bytes : {256, 9 << 20}) {
    const CUdeviceptr in = allocate(size_bytes) + size_bytes - kCount * sizeof(float);
    check(run(load_kernel(fatbin("planted"), "uninitialized"), kTwoWarps, in, out, 0));
    EXPECT_THAT(download<float>(out, 3 * kCount), Each(testing::IsNan()));
  }
}

TEST(Checks, RejectKernelsWhoseBitsTheCardCouldChange) {
  for (const auto& [name, cause] : {std::pair{"fusable_halves", "mul.f16x2: without .rn"},
                                    std::pair{"float_atomic", "order of threads"}}) {
    const Gpu gpu;
    EXPECT_EQ(run(load_kernel(fatbin("planted"), name), {}, allocate(256), allocate(256), 0),
              CUDA_ERROR_INVALID_PTX);
    EXPECT_THAT(graft_sim_last_fault(), HasSubstr(cause));
  }
}

TEST(Checks, WgmmaNeedsItsFencesAndWaits) {
  for (const auto& [fault, cause] :
       {std::pair{WgmmaFault::kNoProxyFence, "no fence.proxy.async"},
        std::pair{WgmmaFault::kNoFence, "no wgmma.fence"},
        std::pair{WgmmaFault::kNoCommit, "wgmma that has not been awaited"},
        std::pair{WgmmaFault::kNoWait, "wgmma that has not been awaited"},
        std::pair{WgmmaFault::kEarlyOverwrite, "shared memory changed"}}) {
    const Gpu gpu;
    CUfunction kernel = load_kernel(fatbin("planted_sm90a"), "product");
    const CUdeviceptr out = allocate(512 * sizeof(float));
    check(run(kernel, {.threads = 128}, out, WgmmaFault::kNone));
    EXPECT_THAT(download<float>(out, 512), Each(32.0F));
    EXPECT_EQ(run(kernel, {.threads = 128}, out, fault), CUDA_ERROR_LAUNCH_FAILED);
    EXPECT_THAT(graft_sim_last_fault(), HasSubstr(cause));
  }
}

TEST(Checks, BulkCopiesNeedTheirMbarrier) {
  for (const auto& [fault, cause] : {std::pair{BulkFault::kNoWait, "has been awaited"},
                                     std::pair{BulkFault::kWrongParity, "has been awaited"},
                                     std::pair{BulkFault::kTooFewBytes, "has been awaited"},
                                     std::pair{BulkFault::kTooManyBytes, "deadlock"},
                                     std::pair{BulkFault::kNoInitBarrier, "no barrier lies"}}) {
    const Gpu gpu;
    CUfunction kernel = load_kernel(fatbin("planted_sm90a"), "reverse_in_bulk");
    const std::vector<float> values = ramp(kCount);
    const CUdeviceptr out = allocate(kCount * sizeof(float));
    check(run(kernel, kTwoWarps, upload(values), out, BulkFault::kNone));
    EXPECT_EQ(download<float>(out, kCount), std::vector(values.rbegin(), values.rend()));
    EXPECT_EQ(run(kernel, kTwoWarps, upload(values), out, fault), CUDA_ERROR_LAUNCH_FAILED);
    EXPECT_THAT(graft_sim_last_fault(), HasSubstr(cause));
  }
}

TEST(Checks, AnOverlappingLaunchMustWaitBeforeItTouchesResults) {
  for (const auto& [planted, cause] : {std::pair{OverlapFault::kEarlyRead, "overlapping launch"},
                                       std::pair{OverlapFault::kReadOnlyCache, "read-only cache"},
                                       std::pair{OverlapFault::kEarlyWrite, "writes global memory"},
                                       std::pair{OverlapFault::kNoWait, "could overtake"}}) {
    const Gpu gpu;
    CUfunction kernel = load_kernel(fatbin("planted_sm90a"), "add_one");
    const CUdeviceptr zeros = upload(std::vector<float>(32));
    CUdeviceptr ones = allocate(32 * sizeof(float));
    CUdeviceptr twos = allocate(32 * sizeof(float));
    const auto add_twice = [&](OverlapFault fault) {
      check(launch(kernel, {}, zeros, ones, OverlapFault::kNone));
      CUlaunchAttribute overlap{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
      overlap.value.programmaticStreamSerializationAllowed = 1;
      const CUlaunchConfig config{1, 1, 1, 32, 1, 1, 0, nullptr, &overlap, 1};
      void* arguments[] = {&ones, &twos, &fault};
      check(cuLaunchKernelEx(&config, kernel, arguments, nullptr));
      return cuStreamSynchronize(nullptr);
    };
    check(add_twice(OverlapFault::kNone));
    EXPECT_THAT(download<float>(twos, 32), Each(2.0F));
    EXPECT_EQ(add_twice(planted), CUDA_ERROR_LAUNCH_FAILED);
    EXPECT_THAT(graft_sim_last_fault(), HasSubstr(cause));
  }
}

TEST(Checks, TheSeedShufflesBlocksAndWarps) {
  const auto order = [](const char* seed, Shape shape) {
    const Gpu gpu({std::pair{"GRAFT_SIM_SEED", seed}});
    const CUdeviceptr out = upload(std::vector<int>(17));
    check(run(load_kernel(fatbin("planted"), "record_order"), shape, out));
    return download<int>(out + sizeof(int), 16);
  };
  for (const Shape shape : {Shape{.blocks = 16}, Shape{.threads = 512}}) {
    EXPECT_TRUE(std::ranges::is_sorted(order("0", shape)));
    EXPECT_EQ(order("1", shape), order("1", shape));
    EXPECT_NE(order("1", shape), order("2", shape));
    EXPECT_TRUE(std::ranges::is_permutation(order("1", shape), order("0", shape)));
  }
}

TEST(Profile, CountsBankConflictsAndSectors) {
  const Gpu gpu;
  CUfunction kernel = load_kernel(fatbin("planted"), "strided");
  // A stride, the passes of one shared access, and the sectors of the global load.
  for (const auto [stride, passes, sectors] :
       {std::array{1, 1, 4}, std::array{2, 2, 8}, std::array{31, 1, 32}, std::array{32, 32, 32}}) {
    graft_sim_reset_counters(1);
    check(run(kernel, {}, upload(ramp(1024)), allocate(128), stride));
    const auto profile = nlohmann::json::parse(graft_sim_report())["kernels"]["strided"];
    EXPECT_EQ(profile["shared_passes"], 2 * passes);
    EXPECT_EQ(profile["bank_conflicts"], 2 * (passes - 1));
    EXPECT_EQ(profile["load_sectors"], sectors);
    EXPECT_EQ(profile["load_bytes"], 128);
    EXPECT_EQ(profile["excess_sectors"], sectors - 4);
    EXPECT_EQ(profile["store_sectors"], 4);
    EXPECT_THAT(profile["lines"].back()["source"], testing::StartsWith("planted.cu:"));
  }
}

}  // namespace
}  // namespace graft::sim
