#include "backend/cuda/rows.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>
#include <numeric>

#include "backend/cuda/kernels/rows.h"
#include "support.h"

namespace graft::test {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
// Narrow, odd and real models' widths, up to more than one thread block holds in registers.
constexpr std::array kWidths{1, 32, 77, 578, 4096, 14'336, 18'944, 16'387};
// For a few roundings, of 2^-24 each, in results of up to about 2.
constexpr double kRoundings = 1e-6;

// Queues ops on two tensors of the same shape.
using Ops = std::function<void(Backend& backend, Tensor x, Tensor y)>;

class RowsTest : public CudaTest {
 protected:
  static std::vector<float> run(Backend& backend, int rows, int cols, std::span<const float> values,
                                const Ops& ops) {
    const Operand x(backend, rows, cols, values.first(product(rows, cols)));
    const Operand y(backend, rows, cols, values.last(product(rows, cols)));
    const Arena::Scope scope(backend.arena());
    ops(backend, x.tensor(), y.tensor());
    std::vector<float> both = x.read();
    std::ranges::copy(y.read(), std::back_inserter(both));
    return both;
  }

  void expect_as_reference(double tolerance, const Ops& ops) {
    for (const int cols : kWidths) {
      const int rows = cols < 1000 ? 4 : 2;
      const std::vector<float> values = random_floats(product(2, rows, cols), random_);
      EXPECT_TRUE(all_near(run(*gpu_, rows, cols, values, ops),
                           run(*reference_, rows, cols, values, ops), tolerance))
          << cols << " columns";
    }
  }

  // The same values on every backend.
  static std::unique_ptr<Vector> vector_on(Backend& backend, int size, int seed = 1) {
    Random random(seed);
    return backend.make_vector(random_floats(size, random));
  }

  static std::vector<int> reversed(int count) {
    std::vector<int> indexes(count);
    std::iota(indexes.rbegin(), indexes.rend(), 0);
    return indexes;
  }

  struct Rounded {
    std::vector<std::uint16_t> values;
    std::vector<float> scales;
  };

  Rounded read(const cuda::HalfRows& rounded, int rows) {
    const auto floats_at = [&](const void* data, int cols) {
      return gpu_->read({static_cast<float*>(const_cast<void*>(data)), rows, cols});
    };
    const std::vector<float> pairs = floats_at(rounded.values, rounded.cols / 2);
    std::vector<std::uint16_t> values(2 * pairs.size());
    std::memcpy(values.data(), pairs.data(), pairs.size() * sizeof(float));
    return {values, floats_at(rounded.scales, 1)};
  }

  // The stages of the latest launch, as initials: u(pdate), n(orm) and r(ounding).
  std::string latest_stages() {
    const auto args = gpu_->stream().last_launch<cuda::RowStagesArgs>("run_row_stages");
    if (!args) return "";
    return std::string(args->update.kind != cuda::RowUpdate::kNone ? "u" : "") +
           (args->norm.out != nullptr ? "n" : "") + (args->rounding.values != nullptr ? "r" : "");
  }

  // Checks that fusion does not change what `ops` leaves in memory. `ops` receives six [rows, cols]
  // matrices at the top of the arena as one tensor, and may allocate over them. With fusion on, its
  // last launch must have `stages`.
  void expect_same_memory_fused(int rows, int cols, const std::string& stages,
                                const std::function<void(Tensor memory)>& ops) {
    const std::vector<float> values = random_floats(product(6, rows, cols), random_);
    const auto memory_after = [&](bool fuses) {
      tuning().fuses = fuses;
      const Tensor memory = [&] {
        const Arena::Scope ended(gpu_->arena());
        return gpu_->allocate(6 * rows, cols);
      }();
      gpu_->write(values, memory);
      const Arena::Scope scope(gpu_->arena());
      ops(memory);
      EXPECT_EQ(latest_stages(), fuses ? stages : "");
      return gpu_->read(memory);
    };
    EXPECT_TRUE(same_bits(memory_after(true), memory_after(false))) << cols << " columns";
  }
};

TEST_P(RowsTest, CopiesAreExact) {
  expect_as_reference(0, [](Backend& backend, Tensor x, Tensor y) {
    backend.gather_rows(x, std::array{x.rows - 1, 0}, y.slice(0, 2));
    backend.scatter_rows(y.slice(x.rows - 1, x.rows), std::array{1}, x);
  });
  expect_as_reference(0, [](Backend& backend, Tensor x, Tensor y) {
    const Tensor part = backend.allocate(x.rows, ceil_div(x.cols, 2));
    backend.copy_columns(x, x.cols / 3, part);
    backend.place_columns(part, x.cols / 2, y);
    backend.scatter_columns(part, reversed(part.cols), x);
  });
}

TEST_P(RowsTest, SingleOperationsAreExact) {
  expect_as_reference(0, [](Backend& backend, Tensor x, Tensor y) {
    backend.scale(x, 1.7F);
    backend.scale_rows(x, {y.data, y.rows, 1});
    backend.scale_columns(x, *vector_on(backend, x.cols));
    backend.scale_columns(y, *vector_on(backend, 1));
    backend.shift_columns(y, *vector_on(backend, x.cols, 2));
    backend.add_to(x, y);
    backend.clamp(y, -0.25F, 0.5F);
  });
}

TEST_P(RowsTest, MixedRowsAreWeightedSums) {
  expect_as_reference(kRoundings, [](Backend& backend, Tensor x, Tensor y) {
    backend.mix_rows(x, std::array{1, 0, 1, 0, x.rows - 1, 0},
                     std::array{0.3F, -0.7F, 0.9F, 1.0F, 0.0F, 0.1F}, y.slice(0, 2));
  });
}

TEST_P(RowsTest, NormsMatchTheReference) {
  // The reference adds up to 1,200 squares in a chain, which errs by about sqrt(1200) roundings.
  expect_as_reference(4 * kRoundings, [](Backend& backend, Tensor x, Tensor y) {
    backend.rms_norm(x, *vector_on(backend, x.cols), 1e-5F, y);
    backend.rms_norm(x, *vector_on(backend, x.cols, 2), 0.5F, x);
  });
  expect_as_reference(kRoundings, [](Backend& backend, Tensor x, Tensor y) {
    backend.center(x, y);
    backend.center(x, x);
  });
}

TEST_P(RowsTest, EachSegmentHasItsOwnWeight) {
  const Ops ops = [](Backend& backend, Tensor x, Tensor y) {
    std::vector<std::unique_ptr<Vector>> weights;
    std::vector<VectorSegment> segments;
    for (const int end : {1, 4, 4, 5, 30, 40}) {
      weights.push_back(vector_on(backend, x.cols, static_cast<int>(weights.size())));
      segments.push_back({segments.empty() ? 0 : segments.back().end, end, weights.back().get()});
    }
    backend.rms_norm_by_segment(x, segments, 1e-6F, y);
  };
  const std::vector<float> values = random_floats(product(40, 32), random_);
  EXPECT_TRUE(
      all_near(run(*gpu_, 40, 32, values, ops), run(*reference_, 40, 32, values, ops), kRoundings));
}

TEST_P(RowsTest, ThereMayBeMoreRowsThanAGridIsHigh) {
  const Ops ops = [](Backend& backend, Tensor x, Tensor y) {
    backend.rms_norm(x, *vector_on(backend, x.cols), 1e-6F, y);
  };
  const std::vector<float> values = random_floats(product(66'000, 4), random_);
  EXPECT_TRUE(all_near(run(*gpu_, 66'000, 4, values, ops), run(*reference_, 66'000, 4, values, ops),
                       kRoundings));
}

TEST_P(RowsTest, ActivationsMatchTheReferenceOverTheirWholeRange) {
  std::vector<float> values{0, -0.0F, 1e-30F, 20, -20, 100, -100, 1e15F, -1e15F, kInfinity, kNan};
  for (int i = -300; i < 300; ++i) values.push_back(static_cast<float>(i) / 32);
  const auto cols = static_cast<int>(values.size());
  std::ranges::copy(random_floats(cols, random_), std::back_inserter(values));
  for (const Activation activation :
       {Activation::kSilu, Activation::kGelu, Activation::kGeluTanh, Activation::kSigmoid,
        Activation::kTanh, Activation::kQuickGelu, Activation::kRelu, Activation::kReluSquared,
        Activation::kIdentity}) {
    for (const int multiplier_rows : {0, 1}) {
      const Ops ops = [&](Backend& backend, Tensor x, Tensor y) {
        backend.activate(x, activation, y.slice(0, multiplier_rows));
      };
      const std::vector<float> actual = run(*gpu_, 1, cols, values, ops);
      const std::vector<float> expected = run(*reference_, 1, cols, values, ops);
      for (std::size_t i = 0; i < values.size(); ++i) {
        // CUDA's functions err by up to 4 units in the last place, of a factor of at most 1.
        const double tolerance = 0x1p-21 * std::max(1.0F, std::abs(values[i]));
        ASSERT_TRUE(all_near({&actual[i], 1}, {&expected[i], 1}, tolerance))
            << "activation " << static_cast<int>(activation) << " of " << values[i];
      }
    }
  }
}

TEST_P(RowsTest, LimitsApplyToBothInputsOfAGatingAndKeepNans) {
  const Operand gate(*gpu_, 1, 5, std::vector<float>{9, 1, 2, kNan, 1});
  const Operand up(*gpu_, 1, 5, std::vector<float>{1, 9, -9, 1, kNan});
  cuda::apply_gating(gpu_->stream(), gate.tensor(), up.tensor(), {Activation::kReluSquared, 3, 1});
  EXPECT_TRUE(all_near(gate.read(), std::vector<float>{18, 4, -8, kNan, kNan}, 0));
  gpu_->clamp(up.tensor(), 0, 2);
  EXPECT_TRUE(all_near(up.read(), std::vector<float>{1, 2, 0, 1, kNan}, 0));
}

TEST_P(RowsTest, RoundingScalesEachRowIntoTheRangeOfHalves) {
  for (const int cols : {1, 77, 4096, 16'387}) {
    const int rounded_cols = round_up(cols, 8) + 16;
    std::vector<float> values;
    for (const float factor : {1.0F, 3e38F, 1e-30F}) {
      for (const float value : random_floats(cols, random_)) values.push_back(value * factor);
    }
    const Operand x(*gpu_, 3, cols, values);
    std::vector<std::int32_t> order(rounded_cols, -1);
    std::iota(order.begin(), order.begin() + cols, 0);
    for (const bool is_shuffled : {false, true}) {
      if (is_shuffled) std::ranges::shuffle(order, random_);
      Rounded expected;
      for (int row = 0; row < 3; ++row) {
        const auto own = std::span(values).subspan(product(row, cols), cols);
        const float largest = std::ranges::max(own, {}, [](float each) { return std::abs(each); });
        const float scale =
            expected.scales.emplace_back(std::ldexp(1.0F, std::ilogb(largest) - 13));
        for (const int col : order) {
          expected.values.push_back(col < 0 ? 0 : float_to_f16(own[col] / scale));
        }
      }
      cuda::Stream& stream = gpu_->stream();
      const std::int32_t* on_device = is_shuffled ? stream.put(order) : nullptr;
      const Rounded actual = read(cuda::round_rows(stream, x.tensor(), rounded_cols, on_device), 3);
      EXPECT_EQ(actual.scales, expected.scales) << cols << " columns";
      EXPECT_EQ(actual.values, expected.values) << cols << " columns";
    }
  }
}

TEST_P(RowsTest, RoundingMarksARowThatIsNotFiniteAndKeepsATinyOne) {
  const Operand x(*gpu_, 4, 2, std::vector<float>{1, kNan, -kInfinity, 1, 0, 0, 0x1p-130F, 0});
  const Rounded rounded = read(cuda::round_rows(gpu_->stream(), x.tensor(), 8, nullptr), 4);
  EXPECT_TRUE(all_near(rounded.scales, std::vector<float>{kNan, kNan, 1, 0x1p-126F}, 0));
  std::vector<std::uint16_t> expected(32);
  expected[24] = float_to_f16(0x1p-4F);
  EXPECT_EQ(rounded.values, expected);
}

TEST_P(RowsTest, FusedStagesLeaveTheSameBitsEverywhere) {
  for (const int cols : {77, 4096, 16'388}) {
    const int rows = cols < 1000 ? 5 : 2;
    const int padded = round_up(cols, 8);
    const auto weight = vector_on(*gpu_, cols);
    const auto block = [&](Tensor memory, int index) {
      return memory.slice(index * rows, (index + 1) * rows);
    };
    std::vector<int> order = reversed(cols);
    order.resize(padded, -1);
    // The norm's output is the addend, as it is when the arena hands the same memory out again.
    expect_same_memory_fused(rows, cols, "unr", [&](Tensor memory) {
      gpu_->add_to(block(memory, 2), block(memory, 3));
      const std::array<VectorSegment, 2> segments{{{0, 1, weight.get()}, {1, rows, weight.get()}}};
      gpu_->rms_norm_by_segment(block(memory, 2), segments, 1e-5F, block(memory, 3));
      cuda::round_rows(gpu_->stream(), block(memory, 3), padded, gpu_->stream().put(order));
    });
    expect_same_memory_fused(rows, cols, "ur", [&](Tensor memory) {
      gpu_->activate(block(memory, 2), Activation::kSigmoid, block(memory, 3));
      cuda::round_rows(gpu_->stream(), block(memory, 2), padded, nullptr);
    });
  }
}

TEST_P(RowsTest, AStageThatWouldOverwriteAnotherRowsInputDoesNotFuse) {
  constexpr int kRows = 8;
  constexpr int kCols = 64;
  const auto weight = vector_on(*gpu_, kCols);
  const auto at = [](Tensor memory, int first) { return memory.slice(first, first + kRows); };
  for (const int out : {1, 7, 9, 15}) {
    expect_same_memory_fused(kRows, kCols, "n", [&](Tensor memory) {
      gpu_->add_to(at(memory, 30), at(memory, 8));
      gpu_->rms_norm(at(memory, 30), *weight, 1e-5F, at(memory, out));
    });
  }
  // The FP16 values occupy the first four rows of `memory`, and the scales start at the fifth.
  for (const auto& [addend, stages] : {std::pair{0, "r"}, {4, "r"}, {5, "unr"}}) {
    expect_same_memory_fused(kRows, kCols, stages, [&, first = addend](Tensor memory) {
      gpu_->add_to(at(memory, 30), at(memory, first));
      gpu_->rms_norm(at(memory, 30), *weight, 1e-5F, at(memory, 20));
      cuda::round_rows(gpu_->stream(), at(memory, 20), kCols, nullptr);
    });
  }
}

TEST_P(RowsTest, AStageFusesOnlyWithTheLaunchThatGivesItsInput) {
  const auto weight = vector_on(*gpu_, 32);
  expect_same_memory_fused(2, 64, "n", [&](Tensor memory) {
    const Tensor x = memory.slice(4, 6);
    gpu_->add_to(x, memory.slice(6, 8));
    gpu_->rms_norm(x.split_rows(32), *weight, 1e-5F, x.split_rows(32));
  });
  expect_same_memory_fused(2, 32, "r", [&](Tensor memory) {
    gpu_->rms_norm(memory.slice(4, 6), *weight, 1e-5F, memory.slice(6, 8));
    cuda::round_rows(gpu_->stream(), memory.slice(4, 6), 32, nullptr);
  });
}

TEST_P(RowsTest, ANormsBitsDependNeitherOnAlignmentNorOnOtherRows) {
  constexpr int kCols = 1024;
  const auto weight = vector_on(*gpu_, kCols);
  const std::vector<float> values = random_floats(kCols, random_);
  const auto normalized = [&](int offset, int rows) {
    const Operand memory(*gpu_, rows + 1, kCols, std::vector(product(rows + 1, kCols), kNan));
    const Tensor x{memory.tensor().data + offset, rows, kCols};
    gpu_->write(values, x.slice(rows - 1, rows));
    gpu_->rms_norm(x, *weight, 1e-5F, x);
    return gpu_->read(x.slice(rows - 1, rows));
  };
  EXPECT_TRUE(same_bits(normalized(0, 1), normalized(1, 3)));
}

TEST_P(RowsTest, NoRowsChangeNothing) {
  const std::vector<float> values = random_floats(16, random_);
  const Ops ops = [&](Backend& backend, Tensor x, Tensor y) {
    const Tensor none = x.slice(0, 0);
    backend.add_to(none, none);
    backend.rms_norm_by_segment(none, {}, 1e-5F, none);
    cuda::round_rows(gpu_->stream(), none, 8, nullptr);
    backend.center(none, none);
    backend.gather_rows(y, {}, none);
    backend.mix_rows(y, {}, {}, none);
    backend.scatter_rows(none, {}, y);
  };
  EXPECT_TRUE(same_bits(run(*gpu_, 1, 8, values, ops), values));
}

GRAFT_ON_PATHS(RowsTest, cuda::Path::kPlain);

}  // namespace
}  // namespace graft::test
