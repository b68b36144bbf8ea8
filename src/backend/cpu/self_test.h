#pragma once

#include <vector>

#include "backend/cpu/kernel_table.h"

namespace graft::cpu {

// A matmul of pseudo-random operands that are the same on every machine. Those of kBf16 make every
// sum exact, so that a BF16 dot product gives the same bits too.
struct MatmulSample {
  Encoding encoding;
  int num_tokens;
  int num_panels;
  int cols;
  int block_size = 0;  // for int8 activations; kBlocks takes kRunCols
  int block_layout = 0;
};

// Rounds the activations and multiplies, as a linear layer would. Returns the sums, with the
// padding around them.
std::vector<float> run_sample(const KernelTable& kernels, const MatmulSample& sample);

// Whether the matmuls of two sets give the same bits on a few samples.
bool passes_self_test(const KernelTable& kernels, const KernelTable& trusted);

}  // namespace graft::cpu
