// Shapes and layouts that today's tools do not write, packed here from their definitions.

#include <fmt/format.h>

#include <numeric>
#include <random>

#include "graft/errors.h"
#include "quant/checkpoint.h"

namespace graft::test {
namespace {

using ::testing::ElementsAre;

constexpr int kNumDraws = 150;

// A [rows, cols] table of small numbers.
struct Table {
  int rows;
  int cols;
  std::vector<int> values = std::vector<int>(product(rows, cols));

  int& at(int row, int col) { return values[product(row, cols) + col]; }
  [[nodiscard]] int at(int row, int col) const { return values[product(row, cols) + col]; }

  [[nodiscard]] Table transposed() const {
    Table out{cols, rows};
    for (int i = 0; i < rows * cols; ++i) out.at(i % cols, i / cols) = values[i];
    return out;
  }

  [[nodiscard]] Table plus(int offset) const {
    Table out = *this;
    for (int& value : out.values) value += offset;
    return out;
  }

  // Each row as a bit stream in 32-bit words, one bit at a time.
  [[nodiscard]] Table packed(int bits, bool pad_words = false) const {
    const int used = pad_words ? 32 / bits * bits : 32;
    Table out{rows, ceil_div(cols * bits, used)};
    for (int row = 0; row < rows; ++row) {
      for (int bit = 0; bit < cols * bits; ++bit) {
        const unsigned value = (at(row, bit / bits) >> (bit % bits)) & 1;
        out.at(row, bit / used) |= static_cast<int>(value << (bit % used));
      }
    }
    return out;
  }

  template <class T>
  [[nodiscard]] StoredTensor as(const std::string& suffix, DType dtype) const {
    return make_tensor("m." + suffix, dtype, {rows, cols},
                       std::vector<T>(values.begin(), values.end()));
  }
  [[nodiscard]] StoredTensor words(const std::string& suffix) const {
    return as<std::int32_t>(suffix, DType::kI32);
  }
};

// A random affine weight. Its scales are whole numbers, so every product is exact.
class Affine {
 public:
  explicit Affine(int seed) : random_(seed) {}

  int draw(int low, int high) { return std::uniform_int_distribution(low, high)(random_); }

  void fill(int num_rows, int num_bits, bool shuffle) {
    rows = num_rows;
    bits = num_bits;
    cols = draw(1, 70);
    group_size = draw(1, 40);
    codes = random_table(cols, 0, (1 << bits) - 1);
    zeros = random_table(ceil_div(cols, group_size), 0, (1 << bits) - 1);
    scales = random_table(zeros.cols, -9, 9);
    for (int k = 0; k < cols; ++k) groups.push_back(k / group_size);
    if (shuffle) std::ranges::shuffle(groups, random_);
  }

  [[nodiscard]] StoredTensor group_index(const std::string& suffix) const {
    return make_tensor("m." + suffix, DType::kI32, {cols}, groups);
  }

  void expect_read(const std::string& config, std::vector<StoredTensor> tensors) const {
    std::vector<float> expected;
    for (int i = 0; i < rows * cols; ++i) {
      const int n = i / cols;
      const int group = groups[i % cols];
      expected.push_back((codes.values[i] - zeros.at(n, group)) * scales.at(n, group));
    }
    ASSERT_EQ(Checkpoint(config, std::move(tensors)).values("m", rows, cols), expected)
        << config << " " << rows << "x" << cols;
  }

  int rows = 0;
  int cols = 0;
  int bits = 0;
  int group_size = 0;
  Table codes{};
  Table zeros{};
  Table scales{};
  std::vector<std::int32_t> groups;

 private:
  Table random_table(int width, int low, int high) {
    Table table{rows, width};
    for (int& value : table.values) value = draw(low, high);
    return table;
  }

  std::mt19937 random_;
};

TEST(Layouts, GptqOfAnyShapeAndVersion) {
  for (int seed = 0; seed < kNumDraws; ++seed) {
    Affine weight(seed);
    const int bits = std::array{2, 3, 4, 8}[seed % 4];
    const bool is_version_1 = weight.draw(0, 1) == 1;
    weight.fill(weight.draw(1, 40), bits, weight.draw(0, 1) == 1);
    Table zeros = weight.zeros.transposed().plus(is_version_1 && bits == 3 ? -1 : 0).packed(bits);
    if (is_version_1 && bits != 3) {
      // As GPTQModel does it: a zero point of 0 borrows from its neighbour.
      for (int& word : zeros.values) word = static_cast<int>(word - ~0U / ((1U << bits) - 1));
    }
    weight.expect_read(
        fmt::format(R"({{"quant_method": "gptq", "bits": {}, "group_size": {}, "sym": false,
                         "format": "{}"}})",
                    bits, weight.group_size, is_version_1 ? "gptq" : "gptq_v2"),
        {weight.codes.packed(bits).transposed().words("qweight"), zeros.words("qzeros"),
         weight.scales.transposed().as<float>("scales", DType::kF32), weight.group_index("g_idx")});
  }
}

TEST(Layouts, GptqInBytesInsteadOfWords) {
  for (int seed = 0; seed < kNumDraws; ++seed) {
    Affine weight(seed);
    weight.fill(weight.draw(1, 9), 8, false);
    weight.expect_read(
        fmt::format(R"({{"quant_method": "gptq", "bits": 8, "group_size": {}, "sym": false}})",
                    weight.group_size),
        {weight.codes.transposed().as<std::uint8_t>("qweight", DType::kI8),
         weight.zeros.transposed().plus(-1).as<std::uint8_t>("qzeros", DType::kI8),
         weight.scales.transposed().as<float>("scales", DType::kF32)});
  }
}

TEST(Layouts, AwqGemmOfAnyShape) {
  const auto interleaved = [](const Table& by_output) {
    const Table plain = by_output.transposed();
    Table out = plain;
    for (std::size_t i = 0; i < out.values.size(); ++i) {
      out.values[i] = plain.values[i / 8 * 8 + std::array{0, 2, 4, 6, 1, 3, 5, 7}[i % 8]];
    }
    return out.packed(4);
  };
  for (int seed = 0; seed < kNumDraws; ++seed) {
    Affine weight(seed);
    weight.fill(8 * weight.draw(1, 11), 4, false);
    weight.expect_read(
        fmt::format(R"({{"quant_method": "awq", "group_size": {}}})", weight.group_size),
        {interleaved(weight.codes).words("qweight"), interleaved(weight.zeros).words("qzeros"),
         weight.scales.transposed().as<float>("scales", DType::kF32)});
  }
}

std::string compressed_tensors(const Affine& weight) {
  return fmt::format(
      R"({{"quant_method": "compressed-tensors", "config_groups": {{"g": {{"targets": ["Linear"],
           "weights": {{"num_bits": {}, "group_size": {}, "symmetric": false}}}}}}}})",
      weight.bits, weight.group_size);
}

TEST(Layouts, CompressedTensorsIntegersOfAnyWidthPackingAndOrder) {
  for (int seed = 0; seed < kNumDraws; ++seed) {
    Affine weight(seed);
    const int bits = 1 + seed % 8;
    const int offset = -(1 << (bits - 1));
    weight.fill(weight.draw(1, 40), bits, weight.draw(0, 1) == 1);
    // Padded words are detectable only when they make a row longer, so only those cases use them.
    const auto pack = [&](const Table& table) {
      return table.packed(
          bits, table.packed(bits, true).cols != table.packed(bits).cols && weight.draw(0, 1) == 1);
    };
    weight.expect_read(
        compressed_tensors(weight),
        {weight.draw(0, 2) > 0 ? pack(weight.codes).words("weight_packed")
                               : weight.codes.plus(offset).as<std::int8_t>("weight", DType::kI8),
         weight.draw(0, 1) == 1
             ? pack(weight.zeros.transposed()).transposed().words("weight_zero_point")
             : weight.zeros.plus(offset).as<std::int8_t>("weight_zero_point", DType::kI8),
         weight.scales.as<float>("weight_scale", DType::kF32), weight.group_index("weight_g_idx")});
  }
}

TEST(Layouts, AGroupIndexMustBeInRange) {
  for (const int group : {-1, 1, std::numeric_limits<int>::max()}) {
    const Checkpoint checkpoint(R"({"quant_method": "gptq", "bits": 8, "group_size": -1})",
                                {Table{1, 1}.words("qweight"), Table{1, 1}.words("qzeros"),
                                 Table{1, 1}.as<float>("scales", DType::kF32),
                                 make_tensor("m.g_idx", DType::kI32, {2}, std::vector{0, group})});
    EXPECT_THAT([&] { (void)checkpoint.values("m", 1, 2); },
                throws_with<CheckpointError>("m.g_idx", "input 1"));
  }
}

TEST(Layouts, SymmetricVersion2LabelledAsVersion1IsAnError) {
  const Checkpoint checkpoint(
      R"({"quant_method": "gptq", "bits": 4})",
      {Table{1, 8}.words("qweight"), Table{1, 8}.plus(8).packed(4).words("qzeros"),
       Table{1, 8}.as<float>("scales", DType::kF32)});
  EXPECT_THAT([&] { (void)checkpoint.values("m", 8, 8); },
              throws_with<CheckpointError>("m.qzeros", "'gptq_v2'"));
}

TEST(Layouts, BitsandbytesBlocksCrossRowEnds) {
  constexpr int kBlock = 32;
  std::vector<float> table(16);
  std::iota(table.begin(), table.end(), -7.0F);
  for (const auto& [rows, cols] : {std::pair{5, 107}, {3, 48}, {7, 6}, {1, 1}}) {
    const int count = rows * cols;
    std::vector<std::uint8_t> bytes(ceil_div(count, 2));
    std::vector<float> absmax(ceil_div(count, kBlock));
    std::iota(absmax.begin(), absmax.end(), 1.0F);
    std::vector<float> expected;
    for (int i = 0; i < count; ++i) {
      const int code = i * i % 13;
      bytes[i / 2] |= i % 2 == 0 ? code << 4 : code;
      expected.push_back(table[code] * absmax[i / kBlock]);
    }
    const auto state = fmt::format(R"({{"blocksize": 32, "shape": [{}, {}]}})", rows, cols);
    const Checkpoint checkpoint(
        R"({"load_in_4bit": true})",
        {make_tensor("m.weight", DType::kU8, {std::ssize(bytes), 1}, bytes),
         make_tensor("m.weight.absmax", DType::kF32, {std::ssize(absmax)}, absmax),
         make_tensor("m.weight.quant_map", DType::kF32, {16}, table),
         make_tensor("m.weight.quant_state.bitsandbytes__nf4", DType::kU8, {std::ssize(state)},
                     std::as_bytes(std::span(state)))});
    EXPECT_EQ(checkpoint.values("m", rows, cols), expected);
  }
}

StoredTensor bytes_tensor(const std::string& name, DType dtype, Shape shape,
                          const std::vector<std::uint8_t>& bytes) {
  return make_tensor(name, dtype, std::move(shape), bytes);
}

TEST(Layouts, NativeFp8TakesPartialBlocksAndExponentScales) {
  // In E4M3, 0x38 is 1 and 0xC0 is -2. A UE8M0 scale of 127 is 1.
  const Checkpoint checkpoint(
      R"({"quant_method": "fp8", "weight_block_size": [2, 2], "scale_fmt": "ue8m0"})",
      {bytes_tensor("m.weight", DType::kF8E4M3, {3, 3},
                    {0x38, 0xC0, 0x38, 0x38, 0x38, 0xC0, 0xC0, 0x38, 0x38}),
       bytes_tensor("m.weight_scale_inv", DType::kF8E8M0, {2, 2}, {127, 128, 126, 130})});
  EXPECT_THAT(checkpoint.values("m", 3, 3), ElementsAre(1, -2, 2, 1, 1, -4, -1, 0.5, 8));
}

TEST(Layouts, NativeFp8MayHoldFp4Modules) {
  const Checkpoint checkpoint(R"({"quant_method": "fp8", "expert_dtype": "fp4"})",
                              {bytes_tensor("m.weight", DType::kI8, {1, 2}, {0x71, 0x3A}),
                               bytes_tensor("m.scale", DType::kF8E8M0, {1, 1}, {128})});
  EXPECT_THAT(checkpoint.values("m", 1, 4), ElementsAre(1, 12, -2, 3));
}

TEST(Layouts, FiniteScalesMayNotOverflow) {
  const Checkpoint checkpoint(R"({"quant_method": "fp8"})",
                              {bytes_tensor("m.weight", DType::kF8E4M3, {1, 1}, {0x7E}),
                               make_tensor("m.weight_scale", DType::kF32, {}, std::vector{3e38F})});
  EXPECT_THAT([&] { (void)checkpoint.values("m", 1, 1); },
              throws_with<CheckpointError>("'m'", "overflow"));
}

}  // namespace
}  // namespace graft::test
