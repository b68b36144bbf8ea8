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
  const float* bias;  // may be null
  float* out;
  const ConvPiece* pieces;
  StateSlots states;
  int x_stride;
  int num_channels;
  int width;
};

// A warp keeps one strip of a head's state in registers: kStripChannels value channels by all key
// channels. In a slot, a head is stored as consecutive strips, each [key_dim, strip width].
inline constexpr int kStripChannels = 4;

// Arguments of delta_rule_N and selective_scan_N, where N is `padded_dim`. Their grid is
// [sequence, value head, strips / kRecurrentWarps]. For the scan, the queries are C, the keys are
// B, the values are x, and a key head is a group.
struct RecurrenceArgs {
  // These two are written by prepare_delta or prepare_scan.
  float* vectors;  // [row, query then key, key head, padded_dim], in the order that lanes load them
  float* gates;    // [row, value head, decay then beta or step]
  const float* values;  // of the first value head
  const float* d;       // the scan's, from the first value head on
  float* out;
  const StateSequence* sequences;
  StateSlots states;
  int value_stride;
  int num_rows;
  int num_key_heads;
  int num_value_heads;
  // Value head h reads key head (first_head + h) / heads_per_key.
  int first_head;
  int heads_per_key;
  int key_dim;
  int padded_dim;
  int value_dim;
};

// The kernels prepare_delta and prepare_scan run one warp for each of RecurrenceArgs::vectors.
// `a_log` and `dt_bias` start at the first value head, as does `dt`.
struct PrepareDeltaArgs {
  RecurrenceArgs recurrence;
  const float* qkv;
  const float* a;
  const float* b;
  const float* a_log;
  const float* dt_bias;
};

struct PrepareScanArgs {
  RecurrenceArgs recurrence;
  const float* bc;  // B, then C
  const float* dt;
  const float* a_log;
  const float* dt_bias;
  int dt_stride;
  float min_step;
  float max_step;
};

}  // namespace graft::cuda
