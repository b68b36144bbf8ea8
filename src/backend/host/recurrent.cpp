#include "backend/host/recurrent.h"

#include <algorithm>
#include <array>
#include <cassert>
#include <cmath>

#include "backend/host/host_backend.h"
#include "base/repeatable_math.h"

namespace graft {
namespace {

float softplus(float x) { return x > 20 ? x : repeatable::log1p(repeatable::exp(x)); }

// How fast each of `count` heads from `first` on decays.
std::vector<float> rates_of(const Vector& a_log, int first, int count) {
  std::vector<float> rates(count);
  std::ranges::transform(values_of(a_log).subspan(first, count), rates.begin(),
                         [](float logarithm) { return repeatable::exp(logarithm); });
  return rates;
}

// Decays below e^-40 are flushed to 0: they erase the state anyway, and would create subnormals.
float decay_of(float rate, float step) {
  const float exponent = -rate * step;
  return exponent < -40 ? 0 : repeatable::exp(exponent);
}

// A run of one sequence's tokens in one head, with no snapshot inside it.
struct HeadRun {
  int head;
  int first_row;
  int num_tokens;
  const float* from;
  float* to;
};

// Takes each head of each sequence through its snapshots to its end, by calls of advance(HeadRun).
template <class Advance>
void advance_heads(ThreadPool& pool, const StateStore& store, std::span<const StateSpan> sequences,
                   int num_heads, std::size_t head_floats, const Advance& advance) {
  pool.run(static_cast<int>(sequences.size()) * num_heads, [&](int task, int /*thread*/) {
    const StateSpan& sequence = sequences[task / num_heads];
    const int head = task % num_heads;
    const auto state = [&](std::optional<BlockId> slot) {
      return static_cast<const HostStateStore&>(store).state(slot, num_heads * head_floats) +
             head * head_floats;
    };
    const float* from = state(sequence.from);
    int done = 0;
    const auto stop_at = [&](int num_tokens, BlockId slot) {
      float* to = state(slot);
      if (num_tokens == done) {
        std::copy_n(from, head_floats, to);
      } else {
        advance(HeadRun{head, sequence.first_row + done, num_tokens - done, from, to});
      }
      from = to;
      done = num_tokens;
    };
    for (const auto& snapshot : sequence.snapshots) stop_at(snapshot.num_tokens, snapshot.slot);
    stop_at(sequence.num_tokens, sequence.to);
  });
}

}  // namespace

std::unique_ptr<StateStore> HostBackend::make_state_store(int num_floats, int num_slots) const {
  return std::make_unique<HostStateStore>(num_floats, num_slots);
}

void HostBackend::convolve(const ConvOp& op, StateStore& store) {
  constexpr int kChannelsPerTask = 1024;
  // A sequence's first piece overwrites the state, so it must cover every token that reads it.
  constexpr int kPieceTokens = kMaxConvWidth;
  const int channels = op.out.cols;
  const std::span<const float> taps = transposed_values_of(*op.taps, channels);
  const int width = static_cast<int>(taps.size()) / channels;
  assert(width <= kMaxConvWidth);
  const auto state_row = [&](std::optional<BlockId> slot, int row) {
    return static_cast<HostStateStore&>(store).state(slot, product(width - 1, channels)) +
           product(row, channels);
  };

  std::vector<std::pair<const StateSpan*, int>> pieces;
  for (const StateSpan& sequence : op.sequences) {
    for (int begin = 0; begin < std::max(1, sequence.num_tokens); begin += kPieceTokens) {
      pieces.emplace_back(&sequence, begin);
    }
  }
  const int num_parts = ceil_div(channels, kChannelsPerTask);
  pool_.run(static_cast<int>(pieces.size()) * num_parts, [&](int index, int /*thread*/) {
    const StateSpan& sequence = *pieces[index / num_parts].first;
    const int begin = pieces[index / num_parts].second;
    const int first = index % num_parts * kChannelsPerTask;
    // Row 0 is the oldest input in the saved state; the step's tokens start at row width - 1.
    const auto input = [&](int row) {
      if (row < width - 1) return state_row(sequence.from, row) + first;
      return op.x.row(sequence.first_row + row - (width - 1)) + op.first_column + first;
    };
    std::array<const float*, kMaxConvWidth> inputs{};
    ConvTask task{.num_channels = std::min(kChannelsPerTask, channels - first),
                  .width = width,
                  .inputs = inputs.data(),
                  .taps = taps.data() + first,
                  .tap_stride = channels,
                  .bias = op.bias == nullptr ? nullptr : values_of(*op.bias).data() + first,
                  .activation = op.activation ? &*op.activation : nullptr,
                  .out = nullptr};
    for (int token = begin; token < std::min(sequence.num_tokens, begin + kPieceTokens); ++token) {
      for (int tap = 0; tap < width; ++tap) inputs[tap] = input(token + tap);
      task.out = op.out.row(sequence.first_row + token) + first;
      recurrent_.convolve(task);
    }
    if (begin != 0) return;
    const auto save = [&](int num_tokens, BlockId slot) {
      for (int row = 0; row < width - 1; ++row) {
        std::copy_n(input(num_tokens + row), task.num_channels, state_row(slot, row) + first);
      }
    };
    for (const auto& snapshot : sequence.snapshots) save(snapshot.num_tokens, snapshot.slot);
    save(sequence.num_tokens, sequence.to);
  });
}

void HostBackend::delta_rule(const DeltaOp& op, StateStore& store) {
  const Arena::Scope scope(arena_);
  const DeltaShape& shape = op.shape;
  const int heads = shape.num_value_heads;
  const Tensor decays = allocate(op.a.rows, heads);
  const Tensor strengths = allocate(op.b.rows, heads);
  const std::vector<float> rates = rates_of(*op.a_log, op.first_head, heads);
  const auto dt_bias = values_of(*op.dt_bias).subspan(op.first_head);
  for_each_row(op.qkv, [&](int row) {
    for (int head = 0; head < 2 * shape.num_key_heads; ++head) {
      float* x = op.qkv.row(row) + product(head, shape.key_dim);
      float factor = 1 / std::sqrt(dot(x, x, shape.key_dim) + 1e-6F);
      if (head < shape.num_key_heads) factor /= std::sqrt(static_cast<float>(shape.key_dim));
      for (int i = 0; i < shape.key_dim; ++i) x[i] *= factor;
    }
    for (int head = 0; head < heads; ++head) {
      decays.row(row)[head] = decay_of(rates[head], softplus(op.a.row(row)[head] + dt_bias[head]));
      strengths.row(row)[head] = 1 / (1 + repeatable::exp(-op.b.row(row)[head]));
    }
  });
  const auto advance = [&](const HeadRun& run) {
    const float* qkv = op.qkv.row(run.first_row);
    const float* q = qkv + product(run.head / (heads / shape.num_key_heads), shape.key_dim);
    const std::size_t column = product(run.head, shape.value_dim);
    recurrent_.delta_rule({.num_tokens = run.num_tokens,
                           .key_dim = shape.key_dim,
                           .value_dim = shape.value_dim,
                           .q = q,
                           .k = q + shape.key_size(),
                           .v = qkv + product(2, shape.key_size()) + column,
                           .qkv_stride = op.qkv.cols,
                           .decays = decays.row(run.first_row) + run.head,
                           .strengths = strengths.row(run.first_row) + run.head,
                           .gate_stride = heads,
                           .from = run.from,
                           .to = run.to,
                           .out = op.out.row(run.first_row) + column,
                           .out_stride = op.out.cols});
  };
  advance_heads(pool_, store, op.sequences, heads, product(shape.key_dim, shape.value_dim),
                advance);
}

void HostBackend::selective_scan(const ScanOp& op, StateStore& store) {
  const Arena::Scope scope(arena_);
  const ScanShape& shape = op.shape;
  const int heads = op.out.cols / shape.head_dim;
  const Tensor decays = allocate(op.dt.rows, heads);
  const Tensor steps = allocate(op.dt.rows, heads);
  const std::vector<float> rates = rates_of(*op.a_log, op.first_head, heads);
  const auto dt_bias = values_of(*op.dt_bias).subspan(op.first_head);
  for_each_row(op.out, [&](int row) {
    const float* dt = op.dt.row(row) + op.first_head;
    for (int i = 0; i < heads; ++i) {
      steps.row(row)[i] = std::clamp(softplus(dt[i] + dt_bias[i]), op.min_step, op.max_step);
      decays.row(row)[i] = decay_of(rates[i], steps.row(row)[i]);
    }
  });
  const auto advance = [&](const HeadRun& run) {
    const int head = op.first_head + run.head;
    const int group = head / (shape.num_heads / shape.num_groups);
    const float* xbc = op.xbc.row(run.first_row);
    const float* b = xbc + shape.x_size() + product(group, shape.state_dim);
    recurrent_.selective_scan({.num_tokens = run.num_tokens,
                               .state_dim = shape.state_dim,
                               .head_dim = shape.head_dim,
                               .x = xbc + product(head, shape.head_dim),
                               .b = b,
                               .c = b + shape.b_size(),
                               .xbc_stride = op.xbc.cols,
                               .decays = decays.row(run.first_row) + run.head,
                               .steps = steps.row(run.first_row) + run.head,
                               .gate_stride = heads,
                               .d = values_of(*op.d)[head],
                               .from = run.from,
                               .to = run.to,
                               .out = op.out.row(run.first_row) + product(run.head, shape.head_dim),
                               .out_stride = op.out.cols});
  };
  advance_heads(pool_, store, op.sequences, heads, product(shape.state_dim, shape.head_dim),
                advance);
}

}  // namespace graft
