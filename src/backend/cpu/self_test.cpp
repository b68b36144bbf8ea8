#include "backend/cpu/self_test.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <random>

#include "backend/cpu/block_layout.h"
#include "base/arithmetic.h"

namespace graft::cpu {
namespace {

// Fills in a sample's layout. A panel's first `codes_offset` bytes are 16- or 32-bit floats up to
// `zeros_offset`, and each record of kBlocks starts with such floats too.
PanelMatrix layout_of(const MatmulSample& sample) {
  PanelMatrix matrix{.encoding = sample.encoding,
                     .cols = sample.cols,
                     .group_size = sample.block_size > 0 ? sample.block_size : 32,
                     .block_size = sample.block_size,
                     .scale_type = ScaleType::kF16,
                     .scale_factor = 1.0F,
                     .block_layout = sample.block_layout};
  int line_cols = 8;
  switch (sample.encoding) {
    case Encoding::kBlocks: {
      const BlockLayout& layout = kBlockLayouts[sample.block_layout];
      matrix.panel_bytes =
          product(sample.cols / kRunCols / layout.record_runs, layout.record_bytes);
      return matrix;
    }
    case Encoding::kF32:
    case Encoding::kF16:
    case Encoding::kBf16:
      matrix.panel_bytes =
          product(sample.cols / (sample.encoding == Encoding::kF32 ? 1 : 2), kLineBytes);
      return matrix;
    case Encoding::kInt16:
      matrix.group_size = kInt16SlabCols;
      matrix.scale_type = ScaleType::kF32;
      line_cols = 2;
      break;
    case Encoding::kFp8:
    case Encoding::kInt8:
      line_cols = 4;
      break;
    case Encoding::kInt4:
    case Encoding::kCodebook:
      break;
  }
  const int num_groups = ceil_div(sample.cols, matrix.group_size);
  matrix.codes_offset = product(num_groups, kLineBytes);
  matrix.panel_bytes = matrix.codes_offset + product(sample.cols / line_cols, kLineBytes);
  if (sample.encoding == Encoding::kInt4 || sample.encoding == Encoding::kInt8) {
    matrix.zeros_offset = matrix.codes_offset / 2;
  }
  return matrix;
}

// Makes random bytes into floats of any 16- or 32-bit type, with magnitudes from 0.5 to 2.
void make_floats(std::byte* bytes, std::size_t count) {
  for (std::size_t i = 1; i < count; i += 2)
    bytes[i] = (bytes[i] & std::byte{0x80}) | std::byte{0x3F};
}

std::vector<std::byte> random_panels(const PanelMatrix& matrix, int num_panels,
                                     std::mt19937_64& random) {
  std::vector<std::byte> bytes(num_panels * matrix.panel_bytes);
  // An FP8 code whose last bit is 0 is not NaN.
  const std::uint64_t mask = matrix.encoding == Encoding::kFp8 ? 0xFEFEFEFEFEFEFEFE : ~0ULL;
  for (std::size_t at = 0; at < bytes.size(); at += sizeof mask) {
    const std::uint64_t word = random() & mask;
    std::memcpy(&bytes[at], &word, sizeof word);
  }
  std::size_t period = matrix.panel_bytes;
  std::size_t float_bytes = matrix.codes_offset > 0 ? matrix.codes_offset : matrix.panel_bytes;
  if (matrix.zeros_offset > 0) float_bytes = matrix.zeros_offset;
  if (matrix.encoding == Encoding::kBlocks) {
    period = kBlockLayouts[matrix.block_layout].record_bytes;
    float_bytes = kBlockLayouts[matrix.block_layout].multipliers_offset;
  }
  for (std::size_t at = 0; at < bytes.size(); at += period) make_floats(&bytes[at], float_bytes);
  return bytes;
}

void fill_tables(PanelMatrix& matrix, std::mt19937_64& random) {
  const bool is_narrow = matrix.encoding == Encoding::kBlocks
                             ? kBlockLayouts[matrix.block_layout].zero < 128
                             : matrix.block_size <= 32;
  matrix.integer_table = {.zero = is_narrow ? 12.0F : 128.0F, .step = 0.3F, .is_narrow = is_narrow};
  for (int i = 0; i < 16; ++i) {
    matrix.integer_table.codes[i] = static_cast<std::uint8_t>(random() % (is_narrow ? 25 : 256));
    matrix.table[i] = static_cast<float>(random() % 1000) / 999;
  }
}

// Small whole numbers, or else fractions with a few outliers.
std::vector<float> random_values(std::size_t count, bool are_whole, std::mt19937_64& random) {
  std::vector<float> values(count);
  for (float& value : values) {
    const std::uint64_t word = random();
    value = are_whole ? static_cast<float>(word % 16) - 8
                      : (static_cast<float>(word >> 40) * 0x1p-23F - 1) * (word % 64 == 0 ? 99 : 1);
  }
  return values;
}

}  // namespace

std::vector<float> run_sample(const KernelTable& kernels, const MatmulSample& sample) {
  struct alignas(kLineBytes) KernelScratch {
    std::byte bytes[kMatmulScratchBytes];
  };
  const auto scratch = std::make_unique_for_overwrite<KernelScratch>();
  std::mt19937_64 random;
  PanelMatrix weight = layout_of(sample);
  fill_tables(weight, random);
  const std::vector<std::byte> panels = random_panels(weight, 1 + sample.num_panels, random);
  weight.data = panels.data();
  const int tokens = sample.num_tokens;
  const int cols = sample.cols;
  const bool is_bf16 = sample.encoding == Encoding::kBf16;
  const std::vector<float> x = random_values(product(tokens, cols), is_bf16, random);
  const int sums_stride = (sample.num_panels + 1) * kPanelRows;
  std::vector<float> sums = random_values(product(tokens + 1, sums_stride), true, random);
  const auto multiply = [&](auto kernel, const void* input, int stride) {
    kernel({&weight, 1, sample.num_panels, tokens, input, stride, sums.data(), sums_stride,
            scratch->bytes});
  };

  if (sample.block_size > 0) {
    const bool is_blocks = sample.encoding == Encoding::kBlocks;
    std::vector<Int8Slab> slabs(product(ceil_div(cols, kSlabCols), tokens));
    for (int t = 0; t < tokens; ++t) {
      kernels.round_to_int8(&x[product(t, cols)], cols, sample.block_size, &slabs[t], tokens);
      if (is_blocks) kernels.sum_groups(weight, &slabs[t], tokens);
    }
    multiply(is_blocks ? kernels.block_matmul : kernels.int8_matmul, slabs.data(), tokens);
  } else if (sample.encoding == Encoding::kInt16) {
    std::vector<Int16Slab> slabs(product(ceil_div(cols, kInt16SlabCols), tokens));
    for (int t = 0; t < tokens; ++t) {
      kernels.round_to_int16(&x[product(t, cols)], cols, &slabs[t], tokens);
    }
    multiply(kernels.int16_matmul, slabs.data(), tokens);
  } else if (is_bf16 && kernels.has_bf16_dot) {
    std::vector<std::uint16_t> halves(x.size());
    kernels.round_to_bf16(x.data(), tokens * cols, halves.data());
    multiply(kernels.float_matmul, halves.data(), cols / 2);
  } else {
    multiply(kernels.float_matmul, x.data(), cols);
  }
  return sums;
}

bool passes_self_test(const KernelTable& kernels, const KernelTable& trusted) {
  // Each instruction and shape of tile that a set may add. Layout 1 is Q4_1, which has minimums.
  constexpr MatmulSample kSamples[] = {{Encoding::kInt4, 17, 4, 192, 128},
                                       {Encoding::kInt8, 9, 4, 64, 32},
                                       {Encoding::kBlocks, 9, 4, 64, kRunCols, 1},
                                       {Encoding::kInt16, 3, 1, 64},
                                       {Encoding::kBf16, 17, 2, 40}};
  return std::ranges::all_of(kSamples, [&](const MatmulSample& sample) {
    return run_sample(kernels, sample) == run_sample(trusted, sample);
  });
}

}  // namespace graft::cpu
