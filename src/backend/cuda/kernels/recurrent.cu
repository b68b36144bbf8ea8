#include "backend/cuda/kernels/device.cuh"
#include "backend/cuda/kernels/recurrent.h"

// The convolution and gated delta rule of linear attention. A token goes through the same
// operations however its sequence is chunked, and states are stored in float32, so chunking does
// not change any bit of the results.

namespace graft::cuda {
namespace {

// The number of lanes that share one value channel. Lane j of them holds the key channels kKeyLanes
// * i + j.
constexpr int kKeyLanes = kWarpSize / kStripChannels;

// The offset of a key channel within a vector of DeltaArgs::unit_vectors. The permutation lets a
// lane load four of its channels as one float4.
GRAFT_DEVICE int offset_of_key(int key) {
  const int i = key / kKeyLanes;
  return (i / 4 * kKeyLanes + key % kKeyLanes) * 4 + i % 4;
}

GRAFT_DEVICE float2 gates_of(const DeltaArgs& args, std::int64_t index, int head) {
  const float a = args.a[index] + args.dt_bias[head];
  const float softplus = a > 20 ? a : log1pf(expf(a));
  const float exponent = -expf(args.a_log[head]) * softplus;
  return {exponent < -40 ? 0.0F : expf(exponent), 1 / (1 + expf(-args.b[index]))};
}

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
struct DeltaToken {
  KeyShare<kDim> query;
  KeyShare<kDim> key;
  float value;
  float2 gates;
};

template <int kDim>
GRAFT_DEVICE void run_delta_rule(const DeltaArgs& args) {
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

  const int key_head = head / (args.num_value_heads / args.num_key_heads);
  const float* queries = args.unit_vectors + key_head * kDim;
  const float* values = args.qkv + 2 * args.num_key_heads * args.key_dim + first_column + channel;
  const auto load_token = [&](std::int64_t row) {
    DeltaToken<kDim> token;
    token.query.load(queries + 2 * row * args.num_key_heads * kDim, key_lane);
    token.key.load(queries + (2 * row + 1) * args.num_key_heads * kDim, key_lane);
    token.value = __ldg(values + row * args.qkv_size());
    token.gates =
        __ldg(reinterpret_cast<const float2*>(args.gates) + row * args.num_value_heads + head);
    return token;
  };

  // If there are enough registers, the next token is loaded while the current one is processed.
  constexpr bool kLoadsAhead = kDim <= 128;
  const int end_row = sequence.first_row + sequence.stops[sequence.num_stops - 1].num_tokens;
  int row = sequence.first_row;
  DeltaToken<kDim> next{};
  if (kLoadsAhead && row < end_row) next = load_token(row);
#pragma unroll 1
  for (int index = 0; index < sequence.num_stops; ++index) {
    const StateStop stop = sequence.stops[index];
#pragma unroll 1
    for (; row < sequence.first_row + stop.num_tokens; ++row) {
      const DeltaToken<kDim> token = kLoadsAhead ? next : load_token(row);
      if (kLoadsAhead && row + 1 < end_row) next = load_token(row + 1);
#pragma unroll
      for (float& entry : state.values) entry *= token.gates.x;
      const float change = (token.value - state.dot(token.key)) * token.gates.y;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        state.values[i] = fmaf(token.key.values[i], change, state.values[i]);
      }
      const float result = state.dot(token.query);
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
  const float* x = args.x + std::int64_t{sequence.first_row} * args.num_channels + channel;
  const float* state = args.states[max(sequence.from, 0)] + channel;
  // A negative token precedes this step's rows, and is read from the convolution state.
  const auto input = [&](int token) {
    if (token >= 0) return __ldg(x + std::int64_t{token} * args.num_channels);
    return sequence.from < 0 ? 0.0F : state[(history + token) * args.num_channels];
  };

  const float* taps = args.taps + channel * args.width;
#pragma unroll 1
  for (int token = piece.begin; token < piece.end; ++token) {
    float sum = 0.0F;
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

GRAFT_KERNEL(kRecurrentThreads) prepare_delta(const DeltaArgs args) {
  const int lane = threadIdx.x % kWarpSize;
  const int index = blockIdx.x * kRecurrentWarps + threadIdx.x / kWarpSize;
  const std::int64_t row = index / (2 * args.num_key_heads);
  const int head = index % (2 * args.num_key_heads);
  if (row >= args.num_rows) return;

  const float* x = args.qkv + row * args.qkv_size() + head * args.key_dim;
  float squares = 0.0F;
  for (int i = lane; i < args.key_dim; i += kWarpSize) squares = fmaf(x[i], x[i], squares);
  float factor = 1 / sqrtf(warp_sum(squares) + 1e-6F);
  if (head < args.num_key_heads) factor /= sqrtf(static_cast<float>(args.key_dim));
  float* unit = args.unit_vectors + std::int64_t{index} * args.padded_dim;
#pragma unroll 1
  for (int i = lane; i < args.padded_dim; i += kWarpSize) {
    unit[offset_of_key(i)] = i < args.key_dim ? x[i] * factor : 0.0F;
  }

#pragma unroll 1
  for (int i = head * kWarpSize + lane; i < args.num_value_heads;
       i += 2 * args.num_key_heads * kWarpSize) {
    const std::int64_t gate = row * args.num_value_heads + i;
    reinterpret_cast<float2*>(args.gates)[gate] = gates_of(args, gate, i);
  }
}

// Without the second launch bound, ptxas may spill registers to fit more blocks on an SM.
GRAFT_KERNEL(kRecurrentThreads, 3) delta_rule_32(const DeltaArgs args) { run_delta_rule<32>(args); }
GRAFT_KERNEL(kRecurrentThreads, 3) delta_rule_128(const DeltaArgs args) {
  run_delta_rule<128>(args);
}
GRAFT_KERNEL(kRecurrentThreads, 2) delta_rule_256(const DeltaArgs args) {
  run_delta_rule<256>(args);
}

}  // namespace graft::cuda
