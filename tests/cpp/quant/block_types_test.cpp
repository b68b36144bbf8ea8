#include <gtest/gtest.h>

#include <cstring>
#include <numeric>

#include "checkpoint/ledger.h"
#include "checkpoint/safetensors.h"
#include "support/files.h"
#include "support/random_weights.h"

namespace graft {
namespace {

std::vector<float> values_of_row(const CanonicalWeight& weight, int row) {
  std::vector<float> values(weight.cols);
  dequantize_row(weight, row, values);
  return values;
}

TEST(BlockTypes, EachEqualsTheGgufPackagesDequantization) {
  Ledger ledger("", read_safetensors(FileBytes::map(test::fixture("block-types.safetensors"))));
  for (const BlockScheme& scheme : block_schemes()) {
    if (!scheme.is_in_gguf()) continue;
    StoredTensor blocks = ledger.take(std::string(scheme.name) + ".blocks");
    blocks.blocks = &scheme;
    const StoredTensor& expected = ledger.take(std::string(scheme.name) + ".values");
    EXPECT_EQ(blocks.to_floats(), expected.to_floats()) << scheme.name;
    EXPECT_EQ(values_of_row(rows_of(block_weight(blocks), 0, 2, 2), 1),
              slice(expected, 2).to_floats())
        << scheme.name;
  }
  ledger.require_all_used("");
}

TEST(BlockTypes, AColumnOrderSaysWhichInputEachStoredColumnMultiplies) {
  test::Random random(1);
  const CanonicalWeight stored = test::random_blocks(scheme_of(BlockType::kQ4K), 1, 256, random);
  std::vector<std::int32_t> order(256);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::rotate(order, order.begin() + 3);
  std::vector<float> expected = values_of_row(stored, 0);
  std::ranges::rotate(expected, expected.end() - 3);
  EXPECT_EQ(values_of_row(block_weight(*stored.stored_rows(), order), 0), expected);
}

TEST(BlockTypes, AScaleOrMinimumThatIsNotFiniteIsRefused) {
  test::Random random(2);
  for (const BlockScheme& scheme : block_schemes()) {
    for (int factor = 0; factor < (scheme.has_minimums ? 2 : 1); ++factor) {
      StoredTensor tensor = *test::random_blocks(scheme, 2, 256, random).stored_rows();
      std::vector<std::byte> bytes(tensor.bytes.begin(), tensor.bytes.end());
      const int offset = scheme.scale_offset + 2 * factor - scheme.block_bytes;
      std::fill_n(bytes.end() + offset, 2, std::byte{0xFF});
      tensor.bytes = bytes;
      EXPECT_THROW(block_weight(tensor), CheckpointError) << scheme.name;
    }
  }
}

}  // namespace
}  // namespace graft
