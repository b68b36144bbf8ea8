#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/pieces.h"

// The columns of a head's state are independent, so the state is stored as strips of [key_dim, a
// few vectors]. A strip stays in L1 for all of the task's tokens. A single pass over the strip
// applies one token's update and multiplies the new state by that token's query and by the next
// token's key.

namespace graft::cpu::GRAFT_ISA {
namespace {

constexpr int kStripVectors = 4;

// A strip is kVectors pieces of `lanes` columns each.
template <int kVectors>
GRAFT_INLINE void run_strip(const DeltaTask& task, int column, int lanes) {
  const std::ptrdiff_t width = kVectors * lanes;
  const auto piece = [&](int v) GRAFT_LAMBDA { return Piece{v * lanes, lanes}; };
  const float* from = task.from + std::ptrdiff_t{column} * task.key_dim;
  float* to = task.to + std::ptrdiff_t{column} * task.key_dim;

  F32 recalled[kVectors] = {};
  for (int i = 0; i < task.key_dim; ++i) {
    GRAFT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      recalled[v] = multiply_add(piece(v).read(from + i * width), splat(task.k[i]), recalled[v]);
    }
  }
  for (int token = 0; token < task.num_tokens; ++token, from = to) {
    const float* q = task.q + token * task.qkv_stride;
    const float* k = task.k + token * task.qkv_stride;
    const float* next_k = token + 1 < task.num_tokens ? k + task.qkv_stride : k;
    const float* values = task.v + token * task.qkv_stride + column;
    const F32 decay = splat(task.decays[token * task.gate_stride]);
    F32 change[kVectors];
    F32 out[kVectors] = {};
    GRAFT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      change[v] =
          (piece(v).read(values) - recalled[v] * decay) * task.strengths[token * task.gate_stride];
      recalled[v] = F32{};
    }
    for (int i = 0; i < task.key_dim; ++i) {
      const F32 key = splat(k[i]);
      const F32 query = splat(q[i]);
      const F32 next_key = splat(next_k[i]);
      GRAFT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const F32 state = multiply_add(key, change[v], piece(v).read(from + i * width) * decay);
        piece(v).write(to + i * width, state);
        out[v] = multiply_add(state, query, out[v]);
        recalled[v] = multiply_add(state, next_key, recalled[v]);
      }
      // Prefetch the next strip, or the next head: decode time is mostly spent reading states.
      GRAFT_UNROLL
      for (int v = 0; v < kVectors; v += kLineBytes / kVectorBytes) {
        __builtin_prefetch(from + (task.key_dim + i) * width + v * kLanes);
      }
    }
    GRAFT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      piece(v).write(task.out + token * task.out_stride + column, out[v]);
    }
  }
}

}  // namespace

void delta_rule(const DeltaTask& task) {
  int column = 0;
  for (; column + kStripVectors * kLanes <= task.value_dim; column += kStripVectors * kLanes) {
    run_strip<kStripVectors>(task, column, kLanes);
  }
  for (; column < task.value_dim; column += kLanes) {
    run_strip<1>(task, column, smaller(kLanes, task.value_dim - column));
  }
}

}  // namespace graft::cpu::GRAFT_ISA
