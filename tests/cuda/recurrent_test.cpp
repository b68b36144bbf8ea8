#include <algorithm>
#include <cmath>

#include "support.h"
#include "support/scan_cases.h"

namespace graft::test {
namespace {

// A real model's size, whole strips, a partial strip, and key sizes that each kernel must pad.
constexpr std::array kShapes = {DeltaShape{1, 2, 128, 128}, DeltaShape{1, 1, 16, 64},
                                DeltaShape{2, 6, 7, 21}, DeltaShape{1, 1, 45, 3},
                                DeltaShape{1, 1, 200, 8}};
constexpr int kTokens = 23;
constexpr int kSlots = 6;

std::vector<float> columns_of(const std::vector<float>& values,
                              std::span<const TokenRange> ranges) {
  const std::size_t cols = values.size() / kTokens;
  std::vector<float> kept;
  for (std::size_t first = 0; first < values.size(); first += cols) {
    for (const auto& [begin, end] : ranges) {
      kept.insert(kept.end(), values.data() + first + begin, values.data() + first + end);
    }
  }
  return kept;
}

std::span<const float> rows_of(const std::vector<float>& values, int begin, int end) {
  const std::size_t cols = values.size() / kTokens;
  return std::span(values).subspan(begin * cols, (end - begin) * cols);
}

// Rows that go through a convolution and then the delta rule.
struct Recurrence {
  Recurrence(const DeltaShape& sizes, Random& random, int conv_width = 4)
      : shape(sizes),
        x(random_floats(product(kTokens, shape.qkv_size()), random)),
        a(random_floats(product(kTokens, shape.num_value_heads), random)),
        b(random_floats(a.size(), random)),
        taps(random_floats(product(shape.qkv_size(), conv_width), random)),
        a_log(random_floats(shape.num_value_heads, random)),
        dt_bias(random_floats(shape.num_value_heads, random)) {}

  Recurrence& start(Backend& on) {
    backend = &on;
    conv_store = on.make_state_store(static_cast<int>(taps.size()) - shape.qkv_size(), kSlots);
    delta_store = on.make_state_store(shape.state_size(), kSlots);
    return *this;
  }

  // Rows that are in no span come out as zeros.
  std::vector<float> convolve(const std::vector<StateSpan>& spans) {
    const Operand in(*backend, kTokens, shape.qkv_size(), x);
    const Operand out(*backend, kTokens, shape.qkv_size(), std::vector<float>(x.size()));
    backend->convolve({in.tensor(), backend->make_vector(taps).get(), out.tensor(), spans},
                      *conv_store);
    return out.read();
  }

  std::vector<float> delta_rule(const std::vector<float>& qkv, const std::vector<StateSpan>& spans,
                                int first_head = 0) {
    const Operand in(*backend, kTokens, shape.qkv_size(), qkv);
    const Operand a_in(*backend, kTokens, shape.num_value_heads, a);
    const Operand b_in(*backend, kTokens, shape.num_value_heads, b);
    const Operand out(*backend, kTokens, shape.value_size(),
                      std::vector<float>(product(kTokens, shape.value_size())));
    backend->delta_rule(
        {shape, in.tensor(), a_in.tensor(), b_in.tensor(), backend->make_vector(a_log).get(),
         backend->make_vector(dt_bias).get(), out.tensor(), spans, first_head},
        *delta_store);
    return out.read();
  }

  std::vector<float> run(const std::vector<StateSpan>& spans) {
    return delta_rule(convolve(spans), spans);
  }

  DeltaShape shape;
  std::vector<float> x, a, b, taps, a_log, dt_bias;
  Backend* backend = nullptr;
  std::unique_ptr<StateStore> conv_store, delta_store;
};

using RecurrentTest = CudaTest;

TEST_P(RecurrentTest, MatchesTheReference) {
  for (const DeltaShape& shape : kShapes) {
    Recurrence problem(shape, random_);
    problem.a[0] = 100;  // past the cutoffs of both softplus and the decay
    const auto expected = problem.start(*reference_).run({{0, kTokens}});
    EXPECT_GT(std::ranges::max(expected), 0.005);
    // Results are below 1. Each token adds a few roundings of 2^-24, which decay with the state.
    EXPECT_TRUE(all_near(problem.start(*gpu_).run({{0, kTokens}}), expected, 2e-6))
        << shape.key_dim;
  }
}

TEST_P(RecurrentTest, AConvolutionOfAnyWidthGoesOnInTheSlotThatItReads) {
  for (const int width : {1, 2, 4, 19}) {
    Recurrence problem({1, 1, 60, 30}, random_, width);
    const auto run = [&](Backend& backend) {
      problem.start(backend).convolve({{5, 2, {}, 1}});
      problem.convolve({{9, 1, 1, 1}});
      return problem.convolve({{0, kTokens, 1, 1}});
    };
    // One rounding per tap, each of a sum below 8.
    const auto expected = run(*reference_);
    EXPECT_TRUE(all_near(run(*gpu_), expected, width * 0x1p-21)) << width;
  }
}

TEST_P(RecurrentTest, GivesTheSameBitsTokenByTokenAndFromASnapshot) {
  for (const DeltaShape& shape : {DeltaShape{1, 1, 128, 8}, kShapes[2]}) {
    Recurrence problem(shape, random_);
    const auto whole = problem.start(*gpu_).run({{0, kTokens, {}, 0, {{2, 1}, {18, 2}, {23, 3}}}});
    const auto has_rows = [&](const StateSpan& span) {
      const int end = span.first_row + span.num_tokens;
      return same_bits(rows_of(problem.run({span}), span.first_row, end),
                       rows_of(whole, span.first_row, end));
    };
    EXPECT_TRUE(same_bits(problem.run({{0, 5, 0, 0}}), problem.run({{0, 5, 3, 3}})));
    for (int again = 0; again < 2; ++again) {
      EXPECT_TRUE(has_rows({2, kTokens - 2, 1, 0}));
      EXPECT_TRUE(has_rows({18, kTokens - 18, 2, 0}));
    }
    EXPECT_TRUE(has_rows({0, 1, {}, 4}));
    for (int token = 1; token < 7; ++token) EXPECT_TRUE(has_rows({token, 1, 4, 4})) << token;
  }
}

TEST_P(RecurrentTest, NeitherANeighbourNorWhatASlotHeldShows) {
  Recurrence problem(kShapes[2], random_);
  const auto alone = problem.start(*gpu_).run({{4, 19, {}, 0}});
  problem.x[0] = NAN;
  EXPECT_TRUE(std::isnan(problem.run({{0, 4, {}, 2}})[0]));
  const auto together = problem.run({{0, 4, {}, 1}, {4, 19, {}, 2}});
  EXPECT_TRUE(same_bits(rows_of(together, 4, kTokens), rows_of(alone, 4, kTokens)));
}

TEST_P(RecurrentTest, SomeOfTheHeadsGiveTheBitsThatTheyHaveAmongAll) {
  Recurrence problem({2, 4, 16, 8}, random_);
  const auto all = problem.start(*gpu_).delta_rule(problem.x, {{0, kTokens}});
  problem.shape = {1, 2, 16, 8};
  for (auto* gates : {&problem.a, &problem.b}) *gates = columns_of(*gates, {{{2, 4}}});
  const auto qkv = columns_of(problem.x, {{{16, 32}, {48, 64}, {80, 96}}});
  EXPECT_TRUE(
      same_bits(problem.delta_rule(qkv, {{0, kTokens, {}, 5}}, 2), columns_of(all, {{{16, 32}}})));
}

TEST_P(RecurrentTest, DecodingStepsRecurWhateverTheirSlotsAndSnapshots) {
  const DeltaShape shape{1, 1, 8, 8};
  Recurrence problem(shape, random_);
  problem.start(*gpu_);
  const Operand x(*gpu_, kTokens, shape.qkv_size(), problem.x);
  const Operand gates(*gpu_, kTokens, 1, problem.a);
  const auto taps = gpu_->make_vector(problem.taps);
  const auto a_log = gpu_->make_vector(problem.a_log);
  gpu_->submit();
  const Tensor qkv = gpu_->allocate(1, shape.qkv_size());
  const Tensor out = gpu_->allocate(1, shape.value_size());
  const Tensor gate = gates.tensor().slice(0, 1);
  for (const StateSpan& span :
       {StateSpan{0, 1, {}, 0}, StateSpan{0, 1, 0, 1, {{1, 2}, {1, 3}}}, StateSpan{0, 1, 2, 2}}) {
    gpu_->convolve({x.tensor().slice(0, 1), taps.get(), qkv, {&span, 1}}, *problem.conv_store);
    gpu_->delta_rule({shape, qkv, gate, gate, a_log.get(), a_log.get(), out, {&span, 1}},
                     *problem.delta_store);
    gpu_->submit();
  }
  EXPECT_EQ(gpu_->stream().num_replays(), 2);
}

TEST_P(RecurrentTest, KeysTooWideForTheKernelsAreRefused) {
  Recurrence problem({1, 1, 257, 1}, random_);
  EXPECT_THROW(problem.start(*gpu_).run({{0, 1}}), cuda::DeviceError);
}

TEST_P(RecurrentTest, TheScanFollowsItsDefinition) {
  expect_scan_follows_its_definition(*gpu_, random_);
}

TEST_P(RecurrentTest, TheScanGivesTheSameBitsHoweverItIsCut) {
  expect_scan_ignores_how_it_is_cut(*gpu_, random_);
}

TEST_P(RecurrentTest, AConvolutionTakesSomeColumnsABiasAndAnActivation) {
  expect_convolution_with_bias_and_activation(*gpu_, 133, random_);
}

TEST_P(RecurrentTest, AScanStateTooWideForTheKernelsIsRefused) {
  EXPECT_THROW(ScanProblem(*gpu_, {1, 1, 1, 257}, random_).run({{0, 1}}), cuda::DeviceError);
}

GRAFT_ON_PATHS(RecurrentTest, cuda::Path::kPlain);

}  // namespace
}  // namespace graft::test
