#include <gmock/gmock.h>

#include <thread>

#include "support.h"

namespace graft::test {
namespace {

class StreamTest : public CudaTest {
 protected:
  // Sends values through a tensor of the arena and back.
  Pending<std::vector<float>> echo(const std::vector<float>& values) {
    const Arena::Scope scope(gpu_->arena());
    const Tensor x = gpu_->allocate(1, static_cast<int>(values.size()));
    gpu_->write(values, x);
    return gpu_->read_later(x);
  }
};

TEST_P(StreamTest, ValuesComeBackWhetherOrNotTheyFitTheTable) {
  for (const std::size_t count : {0, 1, 1025, 300'000, 2'200'000}) {
    const std::vector<float> values = random_floats(count, random_);
    EXPECT_TRUE(same_bits(echo(values)(), values)) << count;
  }
}

TEST_P(StreamTest, ResultsOfSeveralSubmissionsMayBeReadInAnyOrder) {
  std::vector<Pending<std::vector<float>>> results;
  for (int i = 0; i < 6; ++i) {
    results.push_back(echo({static_cast<float>(i)}));
    gpu_->submit();
  }
  for (const int i : {3, 0, 5, 1, 4, 2}) EXPECT_THAT(results[i](), ::testing::ElementsAre(i));
}

TEST_P(StreamTest, SubmissionsThatNobodyWaitsForKeepTheirOwnTables) {
  const Operand all(*gpu_, 10, 1);
  for (int i = 0; i < 10; ++i) {
    gpu_->write(std::vector{static_cast<float>(i)}, all.tensor().slice(i, i + 1));
    gpu_->submit();
  }
  EXPECT_THAT(all.read(), ::testing::ElementsAre(0, 1, 2, 3, 4, 5, 6, 7, 8, 9));
}

TEST_P(StreamTest, AListThatRecursIsReplayedOnNewValues) {
  for (const bool uses_graphs : {false, true}) {
    tuning().uses_graphs = uses_graphs;
    for (int step = 0; step < 4; ++step) {
      const std::vector<float> values = random_floats(100, random_);
      EXPECT_TRUE(same_bits(echo(values)(), values));
    }
    EXPECT_EQ(gpu_->stream().num_replays(), uses_graphs ? 3 : 0);
  }
}

TEST_P(StreamTest, MemoryThatAnotherThreadDropsOutlivesTheLaunchesThatUseIt) {
  const std::vector<float> values = random_floats(64, random_);
  auto x = std::make_unique<Operand>(*gpu_, 1, 64, values);
  const auto result = gpu_->read_later(x->tensor());
  std::thread([&] { x.reset(); }).join();
  EXPECT_TRUE(same_bits(result(), values));
}

TEST_P(StreamTest, ADryRunReservesTheArenaAndRunsNothing) {
  const Operand x(*gpu_, 1, 1, std::vector{1.0F});
  const auto step = [&] {
    const Arena::Scope scope(gpu_->arena());
    gpu_->allocate(4096, 4096);
  };
  const std::size_t reserved = gpu_->reserve_arena([&] {
    step();
    gpu_->write(std::vector{2.0F}, x.tensor());
  });
  EXPECT_GE(reserved, product(4096, 4096, sizeof(float)));
  EXPECT_THAT(x.read(), ::testing::ElementsAre(1));
  const std::size_t free_bytes = gpu_->memory()->free_bytes;
  step();
  EXPECT_EQ(gpu_->memory()->free_bytes, free_bytes);
}

TEST_P(StreamTest, RunningOutOfMemoryGivesTheFiguresAndBreaksNothing) {
  EXPECT_THAT([&] { gpu_->allocate_owned(1 << 20, 1 << 20); },
              ::testing::ThrowsMessage<std::bad_alloc>(::testing::HasSubstr("free of")));
  EXPECT_THAT(echo({5})(), ::testing::ElementsAre(5));
}

GRAFT_ON_PATHS(StreamTest, cuda::Path::kPlain);

}  // namespace
}  // namespace graft::test
