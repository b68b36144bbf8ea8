#include "backend/cuda/kernels/device.cuh"
#include "backend/cuda/kernels/recurrent.h"

// The short convolution, the gated delta rule and the selective scan. A token goes through the same
// operations however its sequence is chunked, and states are stored in float32, so chunking does
// not change any bit of the results.

namespace graft::cuda {
namespace {

// The number of lanes that share one value channel. Lane j of them holds the key channels kKeyLanes
// * i + j.
constexpr int kKeyLanes = kWarpSize / kStripChannels;

// The offset of a key channel within a vector of RecurrenceArgs::vectors. The permutation lets a
// lane load four of its channels as one float4.
GRAFT_DEVICE int offset_of_key(int key) {
  const int i = key / kKeyLanes;
  return (i / 4 * kKeyLanes + key % kKeyLanes) * 4 + i % 4;
}

GRAFT_DEVICE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

GRAFT_DEVICE float decay_of(float a_log, float step) {
  const float exponent = -expf(a_log) * step;
  return exponent < -40 ? 0.0F : expf(exponent);
}

// The work of one warp of prepare_delta or prepare_scan: one vector, and some of its row's gates.
struct Preparation {
  GRAFT_DEVICE explicit Preparation(const RecurrenceArgs& all)
      : args(all),
        lane(threadIdx.x % kWarpSize),
        index(blockIdx.x * kRecurrentWarps + threadIdx.x / kWarpSize),
        row(index / (2 * all.num_key_heads)),
        vector(index % (2 * all.num_key_heads)) {}

  GRAFT_DEVICE void write_vector(const float* x, float factor) const {
    float* padded = args.vectors + std::int64_t{index} * args.padded_dim;
#pragma unroll 1
    for (int i = lane; i < args.padded_dim; i += kWarpSize) {
      padded[offset_of_key(i)] = i < args.key_dim ? x[i] * factor : 0.0F;
    }
  }

  template <class GatesOf>
  GRAFT_DEVICE void write_gates(const GatesOf& gates_of) const {
    float2* gates = reinterpret_cast<float2*>(args.gates) + row * args.num_value_heads;
#pragma unroll 1
    for (int head = vector * kWarpSize + lane; head < args.num_value_heads;
         head += 2 * args.num_key_heads * kWarpSize) {
      gates[head] = gates_of(head);
    }
  }

  const RecurrenceArgs& args;
  int lane;
  int index;
  std::int64_t row;
  int vector;  // within the row
};

// A lane's share of a vector of kDim key channels.
template <int kDim>
struct KeyShare {
  static constexpr int kCount = kDim / kKeyLanes;

  float values[kCount];

  GRAFT_DEVICE void load(const float* vector, int key_lane) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float4 quad = __ldg(reinterpret_cast<const float4*>(vector + i * kKeyLanes) + key_lane);
      values[i] = quad.x;
      values[i + 1] = quad.y;
      values[i + 2] = quad.z;
      values[i + 3] = quad.w;
    }
  }

  // The dot product over all key channels. The whole warp must call this.
  [[nodiscard]] GRAFT_DEVICE float dot(const KeyShare& other) const {
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i % 2] = fmaf(values[i], other.values[i], sums[i % 2]);
    float sum = sums[0] + sums[1];
#pragma unroll
    for (int distance = kStripChannels; distance < kWarpSize; distance *= 2) {
      sum += __shfl_xor_sync(kAllLanes, sum, distance);
    }
    return sum;
  }
};

template <int kDim>
struct RecurrenceToken {
  KeyShare<kDim> query;
  KeyShare<kDim> key;
  float value;
  float2 gates;
};

enum class Rule { kDelta, kScan };

template <Rule kRule, int kDim>
GRAFT_DEVICE void run_recurrence(const RecurrenceArgs& args) {
  constexpr int kCount = KeyShare<kDim>::kCount;
  const int head = blockIdx.y;
  const int strip = (blockIdx.z * kRecurrentWarps + threadIdx.x / kWarpSize) * kStripChannels;
  const int strip_width = min(kStripChannels, args.value_dim - strip);
  if (strip_width <= 0) return;
  const StateSequence sequence = args.sequences[blockIdx.x];
  const int key_lane = threadIdx.x % kWarpSize / kStripChannels;
  // Lanes beyond a narrow strip repeat its last channel, and write nothing.
  const bool has_channel = static_cast<int>(threadIdx.x % kStripChannels) < strip_width;
  const int channel = has_channel ? threadIdx.x % kStripChannels : strip_width - 1;
  const int first_column = head * args.value_dim + strip;
  const int first_entry = first_column * args.key_dim + key_lane * strip_width + channel;
  const int num_keys = (args.key_dim - key_lane + kKeyLanes - 1) / kKeyLanes;

  KeyShare<kDim> state{};
  if (sequence.from >= 0) {
    const float* entries = args.states[sequence.from] + first_entry;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < num_keys) state.values[i] = entries[i * kKeyLanes * strip_width];
    }
  }
  __syncwarp();  // lanes that repeat a channel must read it before its owner overwrites it

  const float* queries = args.vectors + (args.first_head + head) / args.heads_per_key * kDim;
  const float* values = args.values + first_column + channel;
  const float d = kRule == Rule::kScan ? args.d[head] : 0.0F;
  const auto load_token = [&](std::int64_t row) {
    RecurrenceToken<kDim> token;
    token.query.load(queries + 2 * row * args.num_key_heads * kDim, key_lane);
    token.key.load(queries + (2 * row + 1) * args.num_key_heads * kDim, key_lane);
    token.value = __ldg(values + row * args.value_stride);
    token.gates =
        __ldg(reinterpret_cast<const float2*>(args.gates) + row * args.num_value_heads + head);
    return token;
  };

  // If there are enough registers, the next token is loaded while the current one is processed.
  constexpr bool kLoadsAhead = kDim <= 128;
  const int end_row = sequence.first_row + sequence.stops[sequence.num_stops - 1].num_tokens;
  int row = sequence.first_row;
  RecurrenceToken<kDim> next{};
  if (kLoadsAhead && row < end_row) next = load_token(row);
#pragma unroll 1
  for (int index = 0; index < sequence.num_stops; ++index) {
    const StateStop stop = sequence.stops[index];
#pragma unroll 1
    for (; row < sequence.first_row + stop.num_tokens; ++row) {
      const RecurrenceToken<kDim> token = kLoadsAhead ? next : load_token(row);
      if (kLoadsAhead && row + 1 < end_row) next = load_token(row + 1);
#pragma unroll
      for (float& entry : state.values) entry *= token.gates.x;
      float change = token.value;
      if constexpr (kRule == Rule::kDelta) change -= state.dot(token.key);
      change *= token.gates.y;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        state.values[i] = fmaf(token.key.values[i], change, state.values[i]);
      }
      float result = state.dot(token.query);
      if constexpr (kRule == Rule::kScan) result = fmaf(d, token.value, result);
      if (has_channel && key_lane == 0) {
        args.out[std::int64_t{row} * args.num_value_heads * args.value_dim + first_column +
                 channel] = result;
      }
    }
    float* entries = args.states[stop.slot] + first_entry;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (has_channel && i < num_keys) entries[i * kKeyLanes * strip_width] = state.values[i];
    }
  }
}

}  // namespace

GRAFT_KERNEL(kRecurrentThreads) convolve(const ConvolveArgs args) {
  const int channel = blockIdx.y * kRecurrentThreads + threadIdx.x;
  if (channel >= args.num_channels) return;
  const ConvPiece piece = args.pieces[blockIdx.x];
  const StateSequence& sequence = piece.sequence;
  const int history = args.width - 1;
  const float* x = args.x + std::int64_t{sequence.first_row} * args.x_stride + channel;
  const float* state = args.states[max(sequence.from, 0)] + channel;
  // A negative token precedes this step's rows, and is read from the convolution state.
  const auto input = [&](int token) {
    if (token >= 0) return __ldg(x + std::int64_t{token} * args.x_stride);
    return sequence.from < 0 ? 0.0F : state[(history + token) * args.num_channels];
  };

  const float* taps = args.taps + channel * args.width;
  const float bias = args.bias == nullptr ? 0.0F : args.bias[channel];
#pragma unroll 1
  for (int token = piece.begin; token < piece.end; ++token) {
    float sum = bias;
#pragma unroll 4
    for (int tap = 0; tap < args.width; ++tap) {
      sum = fmaf(__ldg(taps + tap), input(token - history + tap), sum);
    }
    args.out[std::int64_t{sequence.first_row + token} * args.num_channels + channel] = sum;
  }

  if (piece.begin != 0) return;
#pragma unroll 1
  for (int index = 0; index < sequence.num_stops; ++index) {
    const StateStop stop = sequence.stops[index];
    float* saved = args.states[stop.slot] + channel;
    // Oldest first, since the slot may be the one that input() reads.
#pragma unroll 1
    for (int i = 0; i < history; ++i) {
      saved[i * args.num_channels] = input(stop.num_tokens - history + i);
    }
  }
}

GRAFT_KERNEL(kRecurrentThreads) prepare_delta(const PrepareDeltaArgs args) {
  const RecurrenceArgs& all = args.recurrence;
  const Preparation warp(all);
  if (warp.row >= all.num_rows) return;

  const float* x = args.qkv + warp.row * all.value_stride + warp.vector * all.key_dim;
  float squares = 0.0F;
  for (int i = warp.lane; i < all.key_dim; i += kWarpSize) squares = fmaf(x[i], x[i], squares);
  float factor = 1 / sqrtf(warp_sum(squares) + 1e-6F);
  if (warp.vector < all.num_key_heads) factor /= sqrtf(static_cast<float>(all.key_dim));
  warp.write_vector(x, factor);
  warp.write_gates([&](int head) {
    const std::int64_t gate = warp.row * all.num_value_heads + head;
    return float2{decay_of(args.a_log[head], softplus(args.a[gate] + args.dt_bias[head])),
                  1 / (1 + expf(-args.b[gate]))};
  });
}

GRAFT_KERNEL(kRecurrentThreads) prepare_scan(const PrepareScanArgs args) {
  const RecurrenceArgs& all = args.recurrence;
  const Preparation warp(all);
  if (warp.row >= all.num_rows) return;

  // The input has B first, and the vectors have C first.
  const int source = (warp.vector + all.num_key_heads) % (2 * all.num_key_heads);
  warp.write_vector(args.bc + warp.row * all.value_stride + source * all.key_dim, 1.0F);
  warp.write_gates([&](int head) {
    float step = softplus(args.dt[warp.row * args.dt_stride + head] + args.dt_bias[head]);
    if (step < args.min_step) step = args.min_step;
    if (step > args.max_step) step = args.max_step;
    return float2{decay_of(args.a_log[head], step), step};
  });
}

// Without the second launch bound, ptxas may spill registers to fit more blocks on an SM.
GRAFT_KERNEL(kRecurrentThreads, 3) delta_rule_32(const RecurrenceArgs args) {
  run_recurrence<Rule::kDelta, 32>(args);
}
GRAFT_KERNEL(kRecurrentThreads, 3) delta_rule_128(const RecurrenceArgs args) {
  run_recurrence<Rule::kDelta, 128>(args);
}
GRAFT_KERNEL(kRecurrentThreads, 2) delta_rule_256(const RecurrenceArgs args) {
  run_recurrence<Rule::kDelta, 256>(args);
}
GRAFT_KERNEL(kRecurrentThreads, 3) selective_scan_32(const RecurrenceArgs args) {
  run_recurrence<Rule::kScan, 32>(args);
}
GRAFT_KERNEL(kRecurrentThreads, 3) selective_scan_128(const RecurrenceArgs args) {
  run_recurrence<Rule::kScan, 128>(args);
}
GRAFT_KERNEL(kRecurrentThreads, 2) selective_scan_256(const RecurrenceArgs args) {
  run_recurrence<Rule::kScan, 256>(args);
}

}  // namespace graft::cuda
