#include "support/backends.h"
#include "support/experts_cases.h"

namespace graft::test {
namespace {

using ExpertsTest = KernelTest;

TEST_P(ExpertsTest, MatchArithmeticInDouble) {
  for (const ExpertsCase& spec : experts_cases()) {
    const ExpertsData data(spec);
    // Two successive matmuls each sum a few dozen float32 terms, which may mostly cancel.
    EXPECT_LT(data.relative_error(LoadedExperts(*reference_, data).run()), 2e-5) << spec;
    // If the CPU has a BF16 dot product, the inputs of a BF16 matrix are rounded to 8 bits.
    const bool rounds = GetParam()->has_bf16_dot && std::ranges::count(spec.forms, Form::kBf16) > 0;
    EXPECT_LT(data.relative_error(LoadedExperts(*unrounded_, data).run()), rounds ? 2e-2 : 2e-5)
        << spec;
  }
}

TEST_P(ExpertsTest, ARowHasTheSameBitsInAnyBatch) {
  for (const ExpertsCase& spec : experts_cases()) {
    SCOPED_TRACE(spec);
    expect_rows_alone_keep_their_bits(*tuned_, ExpertsData(spec));
  }
}

TEST_P(ExpertsTest, SharesOfTheOutputsHaveTheBitsOfTheWhole) {
  for (const ExpertsCase& spec : experts_cases()) {
    SCOPED_TRACE(spec);
    expect_shares_keep_their_bits(*tuned_, ExpertsData(spec));
  }
}

TEST_P(ExpertsTest, ARouterBreaksTiesByTheLowerExpertAndPassesANaNOn) {
  expect_ties_go_to_the_lower_expert_and_nans_pass(*tuned_);
}

GRAFT_ON_EVERY_INSTRUCTION_SET(ExpertsTest);

}  // namespace
}  // namespace graft::test
