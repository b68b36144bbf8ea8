#include "inspect/compare_paths.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "backend/cpu/instruction_sets.h"
#include "support/engines.h"

namespace graft {
namespace {

using cpu::KernelTable;
using cpu::MatmulTask;

const KernelTable& sound() { return cpu::choose_kernels(""); }

PathAgreement agreement_of(const KernelTable& kernels, const char* model,
                           const std::optional<std::filesystem::path>& adapter = {}) {
  return compare_paths(test::options_for(model), test::make_request(40, 1).prompt_token_ids,
                       adapter, &kernels);
}

TEST(ComparePaths, SoundKernelsAgree) {
  for (const KernelTable* kernels : cpu::supported_kernels()) {
    const auto agreement = agreement_of(*kernels, "llama-awq", test::fixture("adapters/llama-r8"));
    EXPECT_EQ(agreement.instruction_set, kernels->name);
    EXPECT_EQ(agreement.errors.size(), 4);  // the embedding, two layers and the head
    EXPECT_EQ(agreement.first_departure, std::nullopt);
    EXPECT_LT(agreement.kl, 0.01);
  }
}

TEST(ComparePaths, BlamesOnlyTheLayerWhoseKernelIsBroken) {
  // Of this model's three layers, only the middle one attends.
  KernelTable broken = sound();
  broken.attend = [](const cpu::AttentionTask& task) {
    cpu::AttentionTask wrong = task;
    wrong.scale = -task.scale;
    sound().attend(wrong);
  };
  const PathAgreement agreement = agreement_of(broken, "qwen3.5-text");
  EXPECT_EQ(agreement.first_departure, 2);
  EXPECT_EQ(std::ranges::count_if(agreement.errors, [](double error) { return error > 0.01; }), 1);
  EXPECT_GT(agreement.kl, 0.01);
}

TEST(ComparePaths, FindsAKernelThatIsBrokenOnlyWhenDecoding) {
  KernelTable broken = sound();
  broken.int8_matmul = [](const MatmulTask& task) {
    if (task.x_stride > 1) sound().int8_matmul(task);
  };
  EXPECT_EQ(agreement_of(broken, "llama-awq").first_departure, 1);
}

TEST(ComparePaths, FindsAKernelThatOnlyAnAdapterUses) {
  KernelTable broken = sound();
  broken.int16_matmul = [](const MatmulTask& /*task*/) {};
  EXPECT_EQ(agreement_of(broken, "llama-awq").first_departure, std::nullopt);
  EXPECT_EQ(agreement_of(broken, "llama-awq", test::fixture("adapters/llama-r8")).first_departure,
            1);
}

TEST(ComparePaths, BlamesTheFirstLayerOfAnEncoderAndGivesBothPathsValues) {
  const auto agreement_on = [](const KernelTable& kernels) {
    return compare_paths(test::options_for(test::fixture("encoders/models/bert-seq")),
                         {2, 9, 1, 30, 5, 63, 3}, std::nullopt, &kernels, {0, 0, 0, 0, 1, 1, 1});
  };
  const PathAgreement right = agreement_on(sound());
  EXPECT_EQ(right.first_departure, std::nullopt);
  EXPECT_EQ(right.task, Task::kClassify);
  ASSERT_EQ(right.fast_values.size(), 3);
  EXPECT_NEAR(right.fast_values[0], right.reference_values[0], 0.01);

  KernelTable broken = sound();
  broken.attend_whole = [](const cpu::WholeAttentionTask& task) {
    cpu::WholeAttentionTask wrong = task;
    wrong.scale = -task.scale;
    sound().attend_whole(wrong);
  };
  const PathAgreement wrong = agreement_on(broken);
  EXPECT_EQ(wrong.first_departure, 1);
  EXPECT_EQ(wrong.reference_values, right.reference_values);
  EXPECT_NE(wrong.fast_values, right.fast_values);
}

TEST(ComparePaths, RefusesTokensThatTheModelLacks) {
  EXPECT_THROW(compare_paths(test::options_for("llama"), {}), RequestError);
  EXPECT_THROW(compare_paths(test::options_for("llama"), {1, 384}), RequestError);
}

}  // namespace
}  // namespace graft
