#include "backend/cuda/self_test.h"

#include "support.h"

namespace graft::test {
namespace {

class SelfTest : public CudaTest {};

TEST_P(SelfTest, PassesAndReplaysAGraph) {
  EXPECT_EQ(cuda::run_self_test(*gpu_), std::nullopt);
  EXPECT_GT(gpu_->stream().num_replays(), 0);
}

GRAFT_ON_PATHS(SelfTest, cuda::Path::kPlain, cuda::Path::kMma, cuda::Path::kWgmma);

}  // namespace
}  // namespace graft::test
