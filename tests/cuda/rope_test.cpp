#include <cmath>

#include "support.h"

namespace graft::test {
namespace {

using RopeTest = CudaTest;

TEST_P(RopeTest, AnglesMatchTheReferenceAtAnyPositionOnEachAxis) {
  const std::vector<Position> positions = {{0, 1, 2},
                                           {17, 355, 4095},
                                           {131'071, 65'536, 99'999},
                                           {1'000'000, 999'983, 3},
                                           {-5, 710, 113},
                                           {10'485'759, 1 << 24, 5},
                                           {2'147'483'647, 123'456'789, 103'993}};
  constexpr int kAngles = 45;
  std::vector<float> frequencies;
  std::vector<int> all_axes;
  for (int i = 0; i < kAngles; ++i) {
    frequencies.push_back(std::pow(500'000.0F, static_cast<float>(-i) / kAngles));
    all_axes.push_back(i % 3);
  }
  for (const std::vector<int>& axes : {std::vector<int>(), all_axes}) {
    const auto run = [&](Backend& backend) {
      const Operand out(backend, static_cast<int>(positions.size()), 2 * kAngles);
      backend.rope_angles(positions, *backend.make_vector(frequencies), axes, 1.25F, out.tensor());
      return out.read();
    };
    // Range reduction errs by up to 2^-23 at the last position, and a few roundings add 2^-24 each.
    EXPECT_TRUE(all_near(run(*gpu_), run(*reference_), 4e-7));
  }
}

TEST_P(RopeTest, RotationsMatchTheReference) {
  constexpr int kRows = 3;
  for (const auto& [rotation, num_angles] :
       {std::pair(Rotation{128}, 64), std::pair(Rotation{80, true}, 40), std::pair(Rotation{20}, 3),
        std::pair(Rotation{72, false, 36}, 18), std::pair(Rotation{9, true, 3}, 2)}) {
    const int cols = 3 * rotation.head_dim;
    const auto values = random_floats(product(kRows, cols), random_);
    const auto turns = random_floats(product(kRows, 2, num_angles), random_);
    const auto run = [&, how = rotation, count = num_angles](Backend& backend) {
      const Operand x(backend, kRows, cols, values);
      const Operand angles(backend, kRows, 2 * count, turns);
      backend.rotate(x.tensor().slice(0, 0), how, angles.tensor().slice(0, 0));
      backend.rotate(x.tensor(), how, angles.tensor());
      return x.read();
    };
    // The host's compiler may contract a product and the sum, which is below 2, into an FMA.
    EXPECT_TRUE(all_near(run(*gpu_), run(*reference_), 0x1p-22)) << rotation.head_dim;
  }
}

TEST_P(RopeTest, ARotationSeesWhatTheOneBeforeItWrote) {
  const auto values = random_floats(product(12, 16), random_);
  // Row offsets in one tensor, so that they can overlap: each rotation's input and its angles.
  for (const std::array<int, 4>& rows :
       {std::array{0, 8, 0, 8}, {0, 8, 2, 8}, {0, 8, 4, 0}, {0, 4, 4, 8}, {0, 8, 4, 8}}) {
    const auto run = [&](Backend& backend) {
      const Operand all(backend, 12, 16, values);
      const auto from = [&](int row) { return all.tensor().slice(row, row + 4); };
      backend.rotate(from(rows[0]), {16}, from(rows[1]));
      backend.rotate(from(rows[2]), {16, true}, from(rows[3]));
      return all.read();
    };
    // Two rotations of values below 4, each with one rounding that an FMA on the host may omit.
    EXPECT_TRUE(all_near(run(*gpu_), run(*reference_), 0x1p-20)) << rows[2] << ", " << rows[3];
  }
}

GRAFT_ON_PATHS(RopeTest, cuda::Path::kPlain);

}  // namespace
}  // namespace graft::test
