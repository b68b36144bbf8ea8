#include "backend/host/recurrent.h"

#include <algorithm>

namespace graft {

HostStateStore::HostStateStore(int num_floats, int num_slots)
    : num_slots_(num_slots),
      memory_(product(num_floats, num_slots + 1, sizeof(float)), Buffer::Pages::kHuge) {}

void HostStateStore::convolve(const ConvOp& op, std::span<const float> taps, ThreadPool& pool,
                              Arena& arena) {
  constexpr int kChannelsPerTask = 512;
  const Arena::Scope scope(arena);
  const int channels = op.x.cols;
  const int width = static_cast<int>(taps.size()) / channels;
  const Tensor by_tap{arena.allocate<float>(taps.size()), width, channels};
  for (int tap = 0; tap < width; ++tap) {
    for (int c = 0; c < channels; ++c) by_tap.row(tap)[c] = taps[product(c, width) + tap];
  }

  const std::size_t size = product(width - 1, channels);
  const int num_parts = ceil_div(channels, kChannelsPerTask);
  pool.run(static_cast<int>(op.sequences.size()) * num_parts, [&](int task, int /*thread*/) {
    const StateSpan& sequence = op.sequences[task / num_parts];
    const int first = task % num_parts * kChannelsPerTask;
    const int count = std::min(kChannelsPerTask, channels - first);
    // Row 0 is the oldest input in the saved state; the step's tokens start at row width - 1.
    const auto input = [&](int row) {
      return first + (row < width - 1 ? state(sequence.from, size) + product(row, channels)
                                      : op.x.row(sequence.first_row + row - (width - 1)));
    };
    for (int token = 0; token < sequence.num_tokens; ++token) {
      float* out = op.out.row(sequence.first_row + token) + first;
      std::fill_n(out, count, 0.0F);
      for (int tap = 0; tap < width; ++tap) {
        const float* weights = by_tap.row(tap) + first;
        const float* x = input(token + tap);
        for (int c = 0; c < count; ++c) out[c] += weights[c] * x[c];
      }
    }
    const auto save = [&](int num_tokens, BlockId slot) {
      for (int row = 0; row < width - 1; ++row) {
        std::copy_n(input(num_tokens + row), count,
                    state(slot, size) + product(row, channels) + first);
      }
    };
    for (const auto& snapshot : sequence.snapshots) save(snapshot.num_tokens, snapshot.slot);
    save(sequence.num_tokens, sequence.to);
  });
}

void HostStateStore::delta_rule(const DeltaOp& op, Tensor decays, Tensor strengths,
                                DeltaKernel kernel, ThreadPool& pool) {
  const DeltaShape& shape = op.shape;
  const int heads = shape.num_value_heads;
  const std::size_t head_floats = product(shape.key_dim, shape.value_dim);
  pool.run(static_cast<int>(op.sequences.size()) * heads, [&](int task, int /*thread*/) {
    const StateSpan& sequence = op.sequences[task / heads];
    const int head = task % heads;
    const std::size_t key_column = product(head / (heads / shape.num_key_heads), shape.key_dim);
    const std::size_t value_column = product(head, shape.value_dim);
    const float* from = state(sequence.from, shape.state_size()) + head * head_floats;
    int done = 0;
    const auto advance = [&](int num_tokens, BlockId slot) {
      const int row = sequence.first_row + done;
      float* to = state(slot, shape.state_size()) + head * head_floats;
      if (num_tokens == done) {
        std::copy_n(from, head_floats, to);
      } else {
        kernel({.num_tokens = num_tokens - done,
                .key_dim = shape.key_dim,
                .value_dim = shape.value_dim,
                .q = op.qkv.row(row) + key_column,
                .k = op.qkv.row(row) + shape.key_size() + key_column,
                .v = op.qkv.row(row) + product(2, shape.key_size()) + value_column,
                .qkv_stride = op.qkv.cols,
                .decays = decays.row(row) + head,
                .strengths = strengths.row(row) + head,
                .gate_stride = heads,
                .from = from,
                .to = to,
                .out = op.out.row(row) + value_column,
                .out_stride = op.out.cols});
      }
      from = to;
      done = num_tokens;
    };
    for (const auto& snapshot : sequence.snapshots) advance(snapshot.num_tokens, snapshot.slot);
    advance(sequence.num_tokens, sequence.to);
  });
}

}  // namespace graft
