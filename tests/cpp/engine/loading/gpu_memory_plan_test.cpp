#include <gmock/gmock.h>

#include <limits>

#include "engine/loading/memory_plan.h"
#include "support/files.h"

namespace graft::test {
namespace {

constexpr std::size_t kMebibyte = std::size_t{1} << 20;
constexpr std::size_t kGibibyte = std::size_t{1} << 30;

// A model of 131072 positions in blocks of 2 MiB, as Llama-3.1-8B. Its weights and a step take
// 6.5 GiB of the budget.
MemoryFacts card_with(std::size_t budget_bytes) {
  return {budget_bytes, 6 * kGibibyte, 512 * kMebibyte, {{{{}, 2 * kMebibyte}}}, 131072, 2048};
}

TEST(GpuBudget, IsAShareOfTheWholeCard) {
  const DeviceMemory memory{80 * kGibibyte, 79 * kGibibyte};
  EXPECT_EQ(gpu_budget_bytes({}, memory), 72 * kGibibyte);
  EXPECT_EQ(gpu_budget_bytes({.gpu_memory_utilization = 0.5}, memory), 40 * kGibibyte);
  EXPECT_EQ(gpu_budget_bytes({}, memory, 2), 36 * kGibibyte);
}

TEST(GpuBudget, IsRefusedIfLessIsFreeWithTheShareThatWouldDo) {
  const DeviceMemory memory{80 * kGibibyte, 30 * kGibibyte};
  EXPECT_THAT([&] { gpu_budget_bytes({}, memory); },
              throws_with<OptionError>("72.00 GiB", "80.00 GiB", "30.00 GiB", "0.37 or less"));
  EXPECT_LE(gpu_budget_bytes({.gpu_memory_utilization = 0.37}, memory), memory.free_bytes);
}

TEST(GpuBudget, IsAllThatIsFreeIfTheCacheHasASize) {
  EXPECT_EQ(
      gpu_budget_bytes({.kv_cache_memory_bytes = kGibibyte}, {80 * kGibibyte, 30 * kGibibyte}),
      30 * kGibibyte);
}

TEST(GpuBudget, NeedsAShareAboveZeroAndUpToOne) {
  for (const double share : {0.0, -1.0, 90.0, std::numeric_limits<double>::quiet_NaN()}) {
    EXPECT_THAT(
        [&] {
          gpu_budget_bytes({.gpu_memory_utilization = share}, {kGibibyte, kGibibyte});
        },
        throws_with<OptionError>("--gpu-memory-utilization", "at most 1"));
  }
}

TEST(GpuMemoryPlan, TheCacheGetsWhatAdaptersAndTheReserveLeave) {
  const MemoryPlan plan = plan_gpu_memory({}, card_with(72 * kGibibyte));
  EXPECT_EQ(plan.reserve_bytes, 512 * kMebibyte);
  EXPECT_EQ(plan.adapter_bytes, 2 * kGibibyte);
  EXPECT_EQ(plan.cache_bytes, 63 * kGibibyte);
  EXPECT_EQ(plan.max_model_len, 131072);
  EXPECT_FALSE(plan.warning);
}

TEST(GpuMemoryPlan, TheCacheIsNoLargerThanAllSequencesCanUseUnlessAsked) {
  EngineOptions options{.max_model_len = 160, .max_num_seqs = 4};
  EXPECT_EQ(plan_gpu_memory(options, card_with(72 * kGibibyte)).cache.groups[0].num_blocks, 40);
  options.kv_cache_memory_bytes = kGibibyte;
  EXPECT_EQ(plan_gpu_memory(options, card_with(72 * kGibibyte)).cache.groups[0].num_blocks, 512);
}

TEST(GpuMemoryPlan, OnASmallCardTheDefaultPoolAndTheDefaultLengthShrink) {
  const MemoryPlan plan = plan_gpu_memory({}, card_with(11 * kGibibyte));
  EXPECT_EQ(plan.adapter_bytes, kGibibyte);
  EXPECT_EQ(plan.max_model_len, 1536 * 16);
  EXPECT_THAT(plan.warning.value_or(""), testing::HasSubstr("131072"));
}

TEST(GpuMemoryPlan, WhatWasAskedOfTheCacheComesBeforeTheDefaultPool) {
  const MemoryFacts facts = card_with(11 * kGibibyte);
  EXPECT_EQ(plan_gpu_memory({.max_model_len = 1792 * 16}, facts).adapter_bytes, 512 * kMebibyte);
  EXPECT_EQ(plan_gpu_memory({.kv_cache_memory_bytes = 4 * kGibibyte}, facts).adapter_bytes, 0);
  EXPECT_EQ(plan_gpu_memory({.kv_cache_memory_bytes = kGibibyte}, facts).adapter_bytes,
            2 * kGibibyte);
}

TEST(GpuMemoryPlan, APoolThatWasAskedForIsKept) {
  const MemoryPlan plan =
      plan_gpu_memory({.lora_memory_bytes = 20 * kGibibyte}, card_with(72 * kGibibyte));
  EXPECT_EQ(plan.adapter_bytes, 20 * kGibibyte);
  EXPECT_EQ(plan.cache_bytes, 45 * kGibibyte);
}

TEST(GpuMemoryPlan, WhatDoesNotFitIsRefusedWithTheFigures) {
  const auto plan = [](const EngineOptions& options, std::size_t budget_bytes = 11 * kGibibyte) {
    return [=] { plan_gpu_memory(options, card_with(budget_bytes)); };
  };
  EXPECT_THAT(plan({.max_model_len = 65536}),
              throws_with<OptionError>("65536 tokens", "8.00 GiB", "11.00 GiB", "--max-model-len"));
  EXPECT_THAT(plan({.kv_cache_memory_bytes = 5 * kGibibyte}),
              throws_with<OptionError>("--kv-cache-memory-bytes", "4.00 GiB"));
  EXPECT_THAT(plan({.lora_memory_bytes = 5 * kGibibyte}),
              throws_with<OptionError>("adapters 5.00 GiB", "--lora-memory-bytes"));
  // 7 GiB leaves 64 MiB, and a cache of 384 tokens is not worth having unless it is asked for.
  EXPECT_THAT(plan({}, 7 * kGibibyte), throws_with<OptionError>("enough for 384"));
  EXPECT_NO_THROW(plan({.max_model_len = 384}, 7 * kGibibyte)());
}

}  // namespace
}  // namespace graft::test
