// GGUF's block types, in every op that takes a weight.

#include <fmt/format.h>

#include <cstring>
#include <numeric>

#include "linear_support.h"
#include "support/experts_cases.h"

namespace graft::test {
namespace {

using cuda::Path;

// The weight after change(block) on each of its blocks.
template <class Change>
CanonicalWeight with_blocks(const CanonicalWeight& weight, const Change& change) {
  StoredTensor tensor = *weight.stored_rows();
  std::vector<std::byte> bytes(tensor.bytes.begin(), tensor.bytes.end());
  for (std::size_t at = 0; at < bytes.size(); at += tensor.blocks->block_bytes) change(&bytes[at]);
  tensor.file = FileBytes::adopt("changed", std::move(bytes));
  tensor.bytes = tensor.file->bytes();
  return block_weight(tensor);
}

// Gives each block the next of `scales`, and a minimum of that size. MXFP4 takes the exponent.
CanonicalWeight with_scales(const CanonicalWeight& weight, const std::vector<float>& scales) {
  const BlockScheme& scheme = *weight.stored_rows()->blocks;
  std::size_t next = 0;
  return with_blocks(weight, [&](std::byte* block) {
    const float scale = scales[next++ % scales.size()];
    if (scheme.type == BlockType::kMxfp4) {
      *block = static_cast<std::byte>(127 + 3 * std::ilogb(scale));
    } else {
      const auto narrow = scheme.type == BlockType::kInt4Bf16 ? float_to_bf16 : float_to_f16;
      const std::array halves = {narrow(scale), narrow(scale)};
      std::memcpy(block + scheme.scale_offset, halves.data(), scheme.has_minimums ? 4 : 2);
    }
  });
}

std::vector<float> values_of(const CanonicalWeight& weight) {
  std::vector<float> values(product(weight.rows, weight.cols));
  for (int row = 0; row < weight.rows; ++row) {
    dequantize_row(weight, row, std::span(values).subspan(product(row, weight.cols)));
  }
  return values;
}

class BlocksTest : public CudaTest {
 protected:
  // Blocks of 32 columns end in the middle of a chunk.
  CanonicalWeight ragged(const BlockScheme& scheme, int rows, int least_cols) {
    return random_blocks(scheme, rows, round_up(least_cols, scheme.block_cols), random_);
  }

  CanonicalWeight shuffled(CanonicalWeight weight) {
    std::vector<std::int32_t>& order = std::get<BlockForm>(weight.form).column_order;
    order.resize(weight.cols);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random_);
    return weight;
  }

  // The weights as the matmul has them, [rows, cols]: each output is a single term.
  std::vector<float> multiplied_values(const CanonicalWeight& weight) {
    std::vector<float> identity(product(weight.cols, weight.cols));
    for (int k = 0; k < weight.cols; ++k) identity[k * weight.cols + k] = 1;
    const std::vector<float> out = Layer(*gpu_, weight, {{0, weight.cols}}).run(identity);
    return values_of(transpose_of(dense_weight(weight.cols, weight.rows, out)));
  }

  std::vector<float> embedded_values(const EmbeddingTable& table, const CanonicalWeight& weight) {
    std::vector<TokenId> tokens(weight.rows);
    std::iota(tokens.begin(), tokens.end(), 0);
    const Operand out(*gpu_, weight.rows, weight.cols);
    gpu_->embed(table, tokens, out.tensor());
    return out.read();
  }
};

TEST_P(BlocksTest, EveryWeightIsInItsPlace) {
  for (const BlockScheme& scheme : block_schemes()) {
    const CanonicalWeight weight = ragged(scheme, 18, 160);
    const std::vector<float> expected = values_of(weight);
    const std::vector<float> actual = multiplied_values(weight);
    for (std::size_t i = 0; i < expected.size(); ++i) {
      // The scale and the weight are rounded. Under multipliers a minimum is too, at the size of a
      // weight of its group.
      double size = std::abs(expected[i]);
      if (scheme.has_minimums && scheme.groups_per_block() > 1) {
        const auto group =
            std::span(expected).subspan(i - i % scheme.group_cols, scheme.group_cols);
        size += std::abs(std::ranges::max(group, {}, [](float w) { return std::abs(w); }));
      }
      ASSERT_NEAR(actual[i], expected[i], GetParam() == Path::kPlain ? 0 : 2 * 0x1p-11 * size)
          << scheme.name << ", weight " << i;
    }
  }
}

// A quantizer puts a group's minimum about half of its range below zero.
TEST_P(BlocksTest, AMinimumAddsNoRoundingToThatOfAnyScale) {
  const auto relative_error = [&](const CanonicalWeight& weight) {
    const std::vector<float> expected = values_of(weight);
    const std::vector<float> actual = multiplied_values(weight);
    double error = 0;
    double norm = 0;
    for (std::size_t i = 0; i < expected.size(); ++i) {
      error += std::pow(actual[i] - expected[i], 2);
      norm += std::pow(expected[i], 2);
    }
    return std::sqrt(error / norm);
  };
  const CanonicalWeight centered =
      with_blocks(ragged(scheme_of(BlockType::kQ4K), 32, 256), [](std::byte* block) {
        const float scale = f16_to_float(load_unaligned<std::uint16_t>(block));
        const std::uint16_t minimum = float_to_f16(7.3F * scale);
        std::memcpy(block + 2, &minimum, 2);
        std::memcpy(block + 8, block + 4, 4);  // the minimums' multipliers become the scales'
        for (int i = 12; i < 16; ++i) block[i] = block[i] << 4 | (block[i] & std::byte{15});
      });
  const CanonicalWeight symmetric =
      random_weight(Form::kInt4Symmetric, 32, 256, {32, false, DType::kF32}, random_);
  EXPECT_LE(relative_error(centered), 1.2 * relative_error(symmetric));
}

TEST_P(BlocksTest, EveryTypeTakesAnAdapterInAnyColumnOrder) {
  for (const BlockScheme& scheme : block_schemes()) {
    SCOPED_TRACE(scheme.name);
    const CanonicalWeight stored = ragged(scheme, 19, 416);
    const std::vector<float> x = random_floats(product(3, stored.cols), random_);
    const std::vector<SegmentSpec> segments = {
        random_adapter(0, 2, stored, Form::kBf16, 4, random_), {2, 3}};
    for (const CanonicalWeight& weight : {stored, shuffled(stored)}) {
      expect_layer(Layer(*gpu_, weight, segments).run(x), GetParam(), weight, segments, x);
    }
  }
}

TEST_P(BlocksTest, TheSmallestAndTheLargestScalesKeepTheirPrecision) {
  for (const BlockScheme& scheme : block_schemes()) {
    SCOPED_TRACE(scheme.name);
    const std::vector<float> x = random_floats(256, random_);
    for (const float scale : {0x3p-24F, 65504.0F}) {
      const CanonicalWeight weight = with_scales(ragged(scheme, 3, 256), {scale});
      expect_layer(Layer(*gpu_, weight, {{0, 1}}).run(x), GetParam(), weight, {{0, 1}}, x);
    }
  }
}

// K is large enough for the deepest pipeline to wrap around its ring of stages.
TEST_P(BlocksTest, NeitherBatchNorVariantNorShareOfTheOutputsChangesABit) {
  for (const BlockScheme& scheme : block_schemes()) {
    SCOPED_TRACE(scheme.name);
    const CanonicalWeight weight = ragged(scheme, 20, 864);
    const std::vector<float> x = random_floats(product(9, weight.cols), random_);
    const Layer layer(*gpu_, weight, {{0, 9}});
    tuning() = {.split_k = false};
    const std::vector<float> whole = layer.run(x);
    expect_layer(whole, GetParam(), weight, {{0, 9}}, x);
    const auto last_token = rows_in(x, weight.cols, 8, 9);
    const auto expected = rows_in(whole, weight.rows, 8, 9);
    for (const int tile_tokens : {8, 32, 64, 128}) {
      tuning() = {.tile_tokens = tile_tokens, .split_k = tile_tokens == 8};
      EXPECT_TRUE(same_bits(layer.run(last_token, 8), expected)) << tile_tokens;
    }
    tuning() = {};
    EXPECT_TRUE(same_bits(Layer(*gpu_, rows_of(weight, 7, 13), {{0, 1}}).run(last_token),
                          expected.subspan(7)));
  }
}

TEST_P(BlocksTest, ExpertsMayDifferInType) {
  ExpertsData data({.router = {2},
                    .num_experts = 5,
                    .hidden_size = 256,
                    .intermediate_size = 256,
                    .num_rows = 4});
  for (int i = 0; i < 3 * data.spec.num_experts; ++i) {
    const CanonicalWeight weight = ragged(block_schemes()[i % block_schemes().size()], 256, 256);
    const auto matrix = std::make_shared<const CanonicalWeight>(i == 4 ? shuffled(weight) : weight);
    for (ExpertsData::Bank& bank : data.banks) bank.experts[i / 3][i % 3].weight = matrix;
  }
  // Row t prefers experts t and t + 1, so that all are picked.
  for (int t = 0; t < data.spec.num_rows; ++t) std::fill_n(&data.logits[6 * product(t)], 2, 4.0F);
  EXPECT_LT(data.relative_error(LoadedExperts(*gpu_, data).run()),
            GetParam() == Path::kPlain ? 2e-5 : 8e-3);
}

TEST_P(BlocksTest, ATiedTableReadsItsExactValuesFromTheHead) {
  for (const BlockScheme& scheme : block_schemes()) {
    SCOPED_TRACE(scheme.name);
    for (const CanonicalWeight& weight :
         {ragged(scheme, 18, 2080), shuffled(ragged(scheme, 2, 32))}) {
      const auto head = gpu_->make_weight(weight, WeightUse::kHead);
      const auto table = gpu_->make_tied_table(weight, *head);
      EXPECT_EQ(table->size_bytes(), 0);
      EXPECT_TRUE(same_bits(embedded_values(*table, weight), values_of(weight)));
    }
  }
}

// Tensor cores cannot hold such a row, so the table needs a copy of its own.
TEST_P(BlocksTest, ATiedTableIsExactWhateverTheRangeOfItsScales) {
  for (const BlockScheme& scheme : block_schemes()) {
    const CanonicalWeight weight = with_scales(ragged(scheme, 2, 512), {0x3p-24F, 65504.0F});
    const auto head = gpu_->make_weight(weight, WeightUse::kHead);
    EXPECT_TRUE(same_bits(embedded_values(*gpu_->make_tied_table(weight, *head), weight),
                          values_of(weight)))
        << scheme.name;
  }
}

// 576 is SmolLM2's width, which is padded by a ninth. MXFP4 is used only for wide experts.
TEST_P(BlocksTest, AWeightTakesLittleMoreThanInItsFile) {
  for (const BlockScheme& scheme : block_schemes()) {
    for (const int cols : {256, scheme.type == BlockType::kMxfp4 ? 2880 : 576, 2048}) {
      const CanonicalWeight weight = ragged(scheme, 32, cols);
      const double limit = 1.15 * static_cast<double>(weight.stored_rows()->bytes.size());
      SCOPED_TRACE(fmt::format("{}, {} columns", scheme.name, weight.cols));
      EXPECT_LE(gpu_->make_weight(weight, WeightUse::kLayer)->size_bytes(), limit);
      EXPECT_LE(gpu_->make_embedding_table(weight)->size_bytes(), limit);
    }
  }
}

GRAFT_ON_PATHS(BlocksTest, Path::kPlain, Path::kMma, Path::kWgmma);

}  // namespace
}  // namespace graft::test
