#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/pieces.h"

// The channels of a head are independent, so its state is stored as strips of [state_dim, a few
// vectors]. A strip stays in the cache for all of the task's tokens. One pass over it applies two
// tokens, which leaves the three multiplications per entry and token as the only limit.

namespace graft::cpu::GRAFT_ISA {
namespace {

// A pass holds an input and a sum for each of its tokens and vectors, and a row of the strip.
constexpr int kPassTokens = 2;
constexpr int kScanVectors = kAccumulators / (2 * kPassTokens + 2);
constexpr int kStateAheadFloats = 1024;  // the prefetch distance

// A strip is kVectors pieces of `lanes` columns each.
template <int kTokens, int kVectors>
GRAFT_INLINE void run_pass(const ScanTask& task, int first_token, int column, int lanes) {
  const std::ptrdiff_t width = kVectors * lanes;
  const auto piece = [&](int v) GRAFT_LAMBDA { return Piece{v * lanes, lanes}; };
  const int state_dim = task.state_dim;
  const std::ptrdiff_t stride = task.xbc_stride;
  const float* from = (first_token == 0 ? task.from : task.to) + std::ptrdiff_t{column} * state_dim;
  float* to = task.to + std::ptrdiff_t{column} * state_dim;
  const float* x = task.x + first_token * stride + column;
  const float* b = task.b + first_token * stride;
  const float* c = task.c + first_token * stride;
  float* out = task.out + first_token * task.out_stride + column;

  F32 decays[kTokens];
  F32 inputs[kTokens][kVectors];
  F32 sums[kTokens][kVectors];
  GRAFT_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    const std::ptrdiff_t gate = (first_token + t) * task.gate_stride;
    decays[t] = splat(task.decays[gate]);
    GRAFT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const F32 values = piece(v).read(x + t * stride);
      inputs[t][v] = values * task.steps[gate];
      sums[t][v] = values * task.d;
      // Rows are too far apart for the hardware to foresee the next pass's.
      __builtin_prefetch(x + (kTokens + t) * stride + v * lanes);
      __builtin_prefetch(out + t * task.out_stride + v * lanes);
    }
  }
  for (int i = 0; i < state_dim; ++i, from += width, to += width) {
    F32 state[kVectors];
    GRAFT_UNROLL
    for (int v = 0; v < kVectors; ++v) state[v] = piece(v).read(from);
    GRAFT_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      const F32 write = splat(b[t * stride + i]);
      const F32 read = splat(c[t * stride + i]);
      GRAFT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        state[v] = multiply_add(state[v], decays[t], write * inputs[t][v]);
        sums[t][v] = multiply_add(state[v], read, sums[t][v]);
      }
    }
    GRAFT_UNROLL
    for (int v = 0; v < kVectors; ++v) piece(v).write(to, state[v]);
    // Decode time is mostly spent reading states from memory.
    if constexpr (kTokens == 1) {
      GRAFT_UNROLL
      for (int v = 0; v < kVectors; v += kLineBytes / kVectorBytes) {
        __builtin_prefetch(from + kStateAheadFloats + v * kLanes);
      }
    }
  }
  GRAFT_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    GRAFT_UNROLL
    for (int v = 0; v < kVectors; ++v) piece(v).write(out + t * task.out_stride, sums[t][v]);
  }
}

template <int kVectors>
GRAFT_INLINE void scan_strip(const ScanTask& task, int column, int lanes) {
  int token = 0;
  for (; token + kPassTokens <= task.num_tokens; token += kPassTokens) {
    run_pass<kPassTokens, kVectors>(task, token, column, lanes);
  }
  for (; token < task.num_tokens; ++token) run_pass<1, kVectors>(task, token, column, lanes);
}

}  // namespace

void selective_scan(const ScanTask& task) {
  int column = 0;
  for (; column + kScanVectors * kLanes <= task.head_dim; column += kScanVectors * kLanes) {
    scan_strip<kScanVectors>(task, column, kLanes);
  }
  for (; column + kLanes <= task.head_dim; column += kLanes) scan_strip<1>(task, column, kLanes);
  if (column < task.head_dim) scan_strip<1>(task, column, task.head_dim - column);
}

}  // namespace graft::cpu::GRAFT_ISA
