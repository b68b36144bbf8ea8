#pragma once

#include <cstddef>
#include <cstdint>

namespace graft::cuda {

inline constexpr int kRecurrentThreads = 128;
inline constexpr int kRecurrentWarps = kRecurrentThreads / 32;

// The state after the sequence's first `num_tokens` tokens in this step is saved to `slot`.
struct StateStop {
  int num_tokens;
  int slot;
};

struct StateSequence {
  const StateStop* stops;  // in order; the last is the sequence's end
  int num_stops;
  int first_row;
  int from;  // the slot of the initial state, or -1 for zeros
};

struct StateSlots {
  float* data;
  std::size_t slot_floats;

  [[nodiscard]] constexpr float* operator[](int slot) const { return data + slot * slot_floats; }
};

// Tokens [begin, end) of a sequence. Only the piece with begin == 0 reads the initial state, and
// that piece also saves the states of all of the sequence's stops.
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

// A warp keeps one strip of a head's state in registers: kStripChannels value channels by all key
// channels. In a slot, a head is stored as consecutive strips, each [key_dim, strip width].
inline constexpr int kStripChannels = 4;

// Arguments of prepare_delta and of delta_rule_N, where N is `padded_dim`. prepare_delta runs one
// warp per row and head of q and k. The grid of delta_rule_N is
// [sequence, value head, strips / kRecurrentWarps].
struct DeltaArgs {
  const float* qkv;
  const float* a;
  const float* b;
  const float* a_log;
  const float* dt_bias;
  float* out;
  // Written by prepare_delta and read by delta_rule_N.
  float* unit_vectors;  // [row, q then k, key head, padded_dim], in the order that lanes load them
  float* gates;         // [row, value head, decay then beta]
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
