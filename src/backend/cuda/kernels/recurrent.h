#pragma once

#include <cstddef>
#include <cstdint>

namespace graft::cuda {

inline constexpr int kRecurrentThreads = 128;
inline constexpr int kRecurrentWarps = kRecurrentThreads / 32;

// After that many tokens of a sequence, the state goes into a slot.
struct StateStop {
  int num_tokens;
  int slot;
};

struct StateSequence {
  const StateStop* stops;  // in order; the last is the sequence's end
  int num_stops;
  int first_row;
  int from;  // a slot, or -1 for zeros
};

struct StateSlots {
  float* data;
  std::size_t slot_floats;

  [[nodiscard]] constexpr float* operator[](int slot) const { return data + slot * slot_floats; }
};

// Tokens [begin, end) of a sequence. Only the piece that begins at 0 reaches back into the state,
// and it also writes all of the sequence's stops.
struct ConvPiece {
  StateSequence sequence;
  int begin;
  int end;
};

// The kernel convolve. Its grid is [piece, channels / kRecurrentThreads], with a thread for each
// channel. A state is [width - 1, num_channels].
struct ConvolveArgs {
  const float* x;
  const float* taps;
  float* out;
  const ConvPiece* pieces;
  StateSlots states;
  int num_channels;
  int width;
};

// A warp keeps a strip of a head's state in its registers: this many value channels, and all keys.
// In a slot, a head is a list of strips, each of them [key_dim, channels of the strip].
inline constexpr int kStripChannels = 4;

// The kernels prepare_delta and delta_rule_32 to delta_rule_256, whose number is `padded_dim`.
// The first has a warp for each row and each head of q and k. The others have the grid
// [sequence, value head, strips / kRecurrentWarps].
struct DeltaArgs {
  const float* qkv;
  const float* a;
  const float* b;
  const float* a_log;
  const float* dt_bias;
  float* out;
  // What prepare_delta leaves for the other kernel.
  float* unit_vectors;  // [row, q then k, key head, padded_dim], in the order that lanes load them
  float* gates;         // [row, value head, decay then strength]
  const StateSequence* sequences;
  StateSlots states;
  int num_rows;
  int num_key_heads;
  int num_value_heads;
  int key_dim;
  int padded_dim;
  int value_dim;

  [[nodiscard]] constexpr int qkv_size() const {
    return 2 * num_key_heads * key_dim + num_value_heads * value_dim;
  }
};

}  // namespace graft::cuda
