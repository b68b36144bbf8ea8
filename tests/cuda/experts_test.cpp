#include "support.h"
#include "support/experts_cases.h"
#include "work_counts.h"

namespace graft::test {
namespace {

using cuda::Path;

class CudaExperts : public CudaTest {
 protected:
  // Two successive matmuls each sum a few dozen terms, which may mostly cancel. Tensor cores round
  // each operand by up to 2^-11, and float32 rounds each sum by up to 2^-24.
  static double tolerance() { return GetParam() == Path::kPlain ? 2e-5 : 8e-3; }

  static ExpertsCase case_named(const std::string& name) {
    const std::vector<ExpertsCase> all = experts_cases();
    return all.at(std::ranges::find(all, name, &ExpertsCase::name) - all.begin());
  }

  void expect_right(const ExpertsData& data) {
    EXPECT_LT(data.relative_error(LoadedExperts(*gpu_, data).run()), tolerance()) << data.spec;
  }
};

TEST_P(CudaExperts, MatchArithmeticInDouble) {
  for (const ExpertsCase& spec : experts_cases()) expect_right(ExpertsData(spec));
}

TEST_P(CudaExperts, ARouterBreaksTiesByTheLowerExpertAndPassesANaNOn) {
  expect_ties_go_to_the_lower_expert_and_nans_pass(*gpu_);
}

TEST_P(CudaExperts, ARowHasTheSameBitsInAnyBatch) {
  for (const char* name : {"deepseek_v3", "llama4", "activation_order", "mixed_forms"}) {
    SCOPED_TRACE(name);
    expect_rows_alone_keep_their_bits(*gpu_, ExpertsData(case_named(name)));
  }
}

TEST_P(CudaExperts, SharesOfTheOutputsHaveTheBitsOfTheWhole) {
  for (const char* name : {"gpt_oss", "nemotron_h", "activation_order"}) {
    SCOPED_TRACE(name);
    expect_shares_keep_their_bits(*gpu_, ExpertsData(case_named(name)));
  }
}

// Several chunks of rows, several tiles for each expert, and more segments than a warp has lanes.
TEST_P(CudaExperts, TheSizeOfATileChangesNoBit) {
  ExpertsData data({.router = {2}, .forms = {Form::kInt4}, .num_experts = 3, .num_rows = 96});
  for (int row = 0; row < 70; ++row) data.bank_of_row[row] = row / 2 % 2;
  const LoadedExperts experts(*gpu_, data);
  const std::vector<float> chosen = experts.run();
  EXPECT_LT(data.relative_error(chosen), tolerance());
  for (const int tile_tokens : {8, 32}) {
    tuning().tile_tokens = tile_tokens;
    EXPECT_TRUE(same_bits(experts.run(), chosen)) << tile_tokens;
  }
}

TEST_P(CudaExperts, AllRowsMayPickTheSameExperts) {
  ExpertsData data({.router = {2}, .num_rows = 40});
  for (std::size_t i = 0; i < data.logits.size(); i += data.spec.num_experts) {
    data.logits[i + 2] = data.logits[i + 7] = 4;
  }
  expect_right(data);
}

// The rows are wider than one warp's strip, and each matmul's K dimension has several parts.
TEST_P(CudaExperts, WideExpertsMatchArithmeticInDouble) {
  for (const bool shuffles_columns : {false, true}) {
    expect_right(ExpertsData({.router = {2},
                              .forms = {Form::kInt4},
                              .shuffles_columns = shuffles_columns,
                              .num_experts = 2,
                              .hidden_size = 1056,
                              .intermediate_size = 64,
                              .num_rows = 4}));
  }
}

TEST_P(CudaExperts, AReplayedGraphFollowsANewRouting) {
  ExpertsData data(case_named("mixtral"));
  const LoadedExperts experts(*gpu_, data);
  const Operand x(*gpu_, data.spec.num_rows, data.spec.hidden_size, data.x);
  const Operand logits(*gpu_, data.spec.num_rows, data.spec.num_experts);
  const Operand out(*gpu_, data.spec.num_rows, data.spec.hidden_size);
  const std::vector<ExpertSegment> segments = experts.segments(0, data.spec.num_rows);
  for (int step = 0; step < 5; ++step) {
    std::ranges::shuffle(data.logits, random_);
    gpu_->write(data.logits, logits.tensor());
    gpu_->experts({x.tensor(), logits.tensor(), out.tensor(), data.spec.router, {}, segments});
    EXPECT_LT(data.relative_error(out.read()), tolerance());
  }
  EXPECT_GT(gpu_->stream().num_replays(), 0);
}

TEST_P(CudaExperts, LaunchesDoNotGrowWithTheAdaptersAndNothingWaits) {
  if (!is_simulated()) GTEST_SKIP() << "only the simulator counts";
  const ExpertsData data(case_named("mixtral"));
  const LoadedExperts experts(*gpu_, data);
  const Operand x(*gpu_, data.spec.num_rows, data.spec.hidden_size, data.x);
  const Operand logits(*gpu_, data.spec.num_rows, data.spec.num_experts, data.logits);
  const Operand out(*gpu_, data.spec.num_rows, data.spec.hidden_size);
  const auto count_launches = [&](int end) {
    static_cast<void>(x.read());
    reset_counters(false);
    gpu_->experts({x.tensor().slice(0, end),
                   logits.tensor().slice(0, end),
                   out.tensor().slice(0, end),
                   data.spec.router,
                   {},
                   experts.segments(0, end)});
    gpu_->submit();
    const auto counters = read_counters();
    EXPECT_EQ(counters.at("host_syncs"), 0);
    return counters.at("launches").get<int>();
  };
  EXPECT_EQ(count_launches(3), 7);                   // with no adapter
  EXPECT_EQ(count_launches(6), 9);                   // with one
  EXPECT_EQ(count_launches(data.spec.num_rows), 9);  // with two, in four segments
}

GRAFT_ON_PATHS(CudaExperts, Path::kPlain, Path::kMma, Path::kWgmma);

// The router and the sort are the same on every path.
using CudaRouter = CudaExperts;

TEST_P(CudaRouter, SortsThePicksOfRealFamilies) {
  const auto narrow = [](ExpertsCase spec) {
    spec.hidden_size = spec.intermediate_size = 8;
    return ExpertsData(spec);
  };
  expect_right(narrow({.name = "qwen3_next", .router = {10}, .num_experts = 512, .num_rows = 300}));
  expect_right(narrow({.name = "deepseek_v3",
                       .router = {8, RouterScore::kSigmoidOfPicked, 8, 4, 2.5F},
                       .has_selection_bias = true,
                       .num_experts = 256,
                       .num_rows = 33}));
  expect_right(narrow({.name = "qwen1.5_moe",
                       .router = {4, RouterScore::kSoftmax},
                       .num_experts = 60,
                       .num_rows = 1}));
}

GRAFT_ON_PATHS(CudaRouter, Path::kPlain);

}  // namespace
}  // namespace graft::test
