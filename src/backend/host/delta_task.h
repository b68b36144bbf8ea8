#pragma once

#include <cstddef>

namespace graft {

// One value head of DeltaOp, over one or more tokens. It is plain data, so kernels can take it.
struct DeltaTask {
  int num_tokens;
  int key_dim;
  int value_dim;
  const float* q;  // normalized and scaled; with k and v, `qkv_stride` from one token to the next
  const float* k;  // normalized
  const float* v;
  std::ptrdiff_t qkv_stride;
  const float* decays;  // the state's decay factors; these and `strengths` are `gate_stride` apart
  const float* strengths;
  std::ptrdiff_t gate_stride;
  const float* from;  // the initial state, key_dim * value_dim floats; may equal `to`
  float* to;
  float* out;
  std::ptrdiff_t out_stride;
};

using DeltaKernel = void (*)(const DeltaTask& task);

}  // namespace graft
