#pragma once

#include <cstddef>

#include "backend/activation.h"

// The pieces into which a host backend cuts the recurrent ops. They are plain data, so kernels can
// take them.

namespace graft {

// Some channels of ConvOp, for one token.
struct ConvTask {
  int num_channels;
  int width;
  const float* const* inputs;  // `width` rows, the oldest first
  const float* taps;           // `width` rows, `tap_stride` apart
  std::ptrdiff_t tap_stride;
  const float* bias;  // may be null, as may `activation`
  const Activation* activation;
  float* out;
};

// One value head of DeltaOp, over one or more tokens.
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

// One head of ScanOp, over one or more tokens.
struct ScanTask {
  int num_tokens;
  int state_dim;
  int head_dim;
  const float* x;  // with b and c, `xbc_stride` from one token to the next
  const float* b;
  const float* c;
  std::ptrdiff_t xbc_stride;
  const float* decays;  // the state's decay factors; these and `steps` are `gate_stride` apart
  const float* steps;
  std::ptrdiff_t gate_stride;
  float d;
  const float* from;  // the initial state, state_dim * head_dim floats; may equal `to`
  float* to;
  float* out;
  std::ptrdiff_t out_stride;
};

struct RecurrentKernels {
  void (*convolve)(const ConvTask& task);
  void (*delta_rule)(const DeltaTask& task);
  void (*selective_scan)(const ScanTask& task);
};

}  // namespace graft
