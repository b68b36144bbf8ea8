#include <cmath>
#include <numeric>

#include "support/backends.h"

namespace graft::test {
namespace {

// Inputs of random lengths, with two query heads for each of two KV heads.
struct PackedInputs {
  PackedInputs(const std::vector<int>& lengths, int dim, Random& random)
      : head_dim(dim),
        q(std::accumulate(lengths.begin(), lengths.end(), 0), 4 * dim, random),
        k(q.rows, 2 * dim, random),
        v(q.rows, 2 * dim, random) {
    for (int row = 0; const int length : lengths) {
      groups.push_back({row, row + length});
      row += length;
    }
  }

  // Attends within `some` of the groups. The other rows stay zero.
  Matrix run(Backend& backend, std::span<const TokenRange> some) {
    Matrix out(q.rows, q.cols);
    const int begin = some.front().begin;
    const int end = some.back().end;
    std::vector<TokenRange> shifted;
    for (const TokenRange& group : some)
      shifted.push_back({group.begin - begin, group.end - begin});
    backend.whole_attention({q.tensor().slice(begin, end), k.tensor().slice(begin, end),
                             v.tensor().slice(begin, end), out.tensor().slice(begin, end), head_dim,
                             shifted, 0.7F, reach, bias.tensor()});
    return out;
  }

  int head_dim;
  Matrix q;
  Matrix k;
  Matrix v;
  std::vector<TokenRange> groups;
  std::optional<int> reach;
  Matrix bias{0, 0};
};

using WholeAttentionTest = KernelTest;

TEST_P(WholeAttentionTest, MatchesTheReferenceAndIgnoresOtherInputs) {
  const auto up_to = [&](int limit) { return 1 + static_cast<int>(random_() % limit); };
  const std::array<std::optional<int>, 5> reaches = {std::nullopt, 0, 5, 64, 1 << 30};
  for (std::size_t trial = 0; trial < 10; ++trial) {
    SCOPED_TRACE(trial);
    PackedInputs inputs({up_to(17), up_to(150), up_to(70)}, std::array{2, 16, 26}.at(trial % 3),
                        random_);
    inputs.reach = reaches.at(trial % reaches.size());
    if (trial % 2 == 1) inputs.bias = Matrix(4, 2 * up_to(40) - 1, random_);
    const Matrix expected = inputs.run(*reference_, inputs.groups);
    Matrix together = inputs.run(*tuned_, inputs.groups);
    for (std::size_t i = 0; i < expected.values.size(); ++i) {
      ASSERT_NEAR(together.values[i], expected.values[i], 2e-6) << i;
    }
    const auto [begin, end] = inputs.groups[1];
    Matrix alone = inputs.run(*tuned_alone_, std::span(inputs.groups).subspan(1, 1));
    EXPECT_TRUE(same_bits(alone.tensor().slice(begin, end), together.tensor().slice(begin, end)));
  }
}

TEST_P(WholeAttentionTest, ABiasPicksTheKeyAtItsDistance) {
  PackedInputs inputs({70}, 8, random_);
  inputs.bias = Matrix(4, 7);
  for (int head = 0; head < 4; ++head) inputs.bias.at(head, 3 + 2) = 1000.0F;
  for (Backend* backend : {reference_.get(), tuned_.get()}) {
    Matrix out = inputs.run(*backend, inputs.groups);
    for (int row = 0; row + 2 < out.rows; ++row) {
      EXPECT_FLOAT_EQ(out.at(row, 31), inputs.v.at(row + 2, 15)) << row;
    }
  }
}

TEST_P(WholeAttentionTest, ANonFiniteKeySpoilsItsOwnInputAndNoOther) {
  PackedInputs inputs({5, 20, 3}, 16, random_);
  inputs.k.at(5, 0) = NAN;
  Matrix out = inputs.run(*tuned_, inputs.groups);
  for (int row = 0; row < out.rows; ++row) {
    EXPECT_EQ(std::isnan(out.at(row, 0)), row >= 5 && row < 25) << row;
  }
}

GRAFT_ON_EVERY_INSTRUCTION_SET(WholeAttentionTest);

}  // namespace
}  // namespace graft::test
