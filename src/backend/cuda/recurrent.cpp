#include "backend/cuda/kernels/recurrent.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <vector>

#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/table_memo.h"

namespace graft::cuda {
namespace {

struct RecurrenceKernels {
  int padded_dim;
  std::string_view delta_rule;
  std::string_view selective_scan;
};

constexpr std::array kRecurrenceKernels = {
    RecurrenceKernels{32, "delta_rule_32", "selective_scan_32"},
    RecurrenceKernels{128, "delta_rule_128", "selective_scan_128"},
    RecurrenceKernels{256, "delta_rule_256", "selective_scan_256"}};

// `what` completes "This model's ... of N channels".
const RecurrenceKernels& find_recurrence_kernels(int key_dim, std::string_view what) {
  for (const RecurrenceKernels& kernels : kRecurrenceKernels) {
    if (key_dim <= kernels.padded_dim) return kernels;
  }
  throw DeviceError(
      fmt::format("This model's {} of {} channels, but the GPU's kernels take at most {}. Run it "
                  "with --device cpu.",
                  what, key_dim, kRecurrenceKernels.back().padded_dim));
}

LaunchShape warp_for_each_vector(const RecurrenceArgs& args) {
  return {{ceil_div(args.num_rows * 2 * args.num_key_heads, kRecurrentWarps)}, kRecurrentThreads};
}

LaunchShape warp_for_each_strip(const RecurrenceArgs& args, std::span<const StateSpan> sequences) {
  return {{static_cast<int>(sequences.size()), args.num_value_heads,
           ceil_div(args.value_dim, kStripChannels * kRecurrentWarps)},
          kRecurrentThreads};
}

class DeviceStateStore final : public StateStore {
 public:
  DeviceStateStore(Device& device, int num_floats, int num_slots)
      : memory_(device.allocate(product(num_floats, num_slots, sizeof(float)))),
        slot_floats_(num_floats) {}

  [[nodiscard]] std::size_t size_bytes() const override { return memory_.size_bytes(); }
  [[nodiscard]] StateSlots slots() const { return {memory_.as<float>(), slot_floats_}; }

 private:
  DeviceBuffer memory_;
  std::size_t slot_floats_;
};

std::vector<std::int32_t> key_of_state_spans(std::span<const StateSpan> spans) {
  std::vector<std::int32_t> key;
  for (const StateSpan& span : spans) {
    key.insert(key.end(), {span.first_row, span.num_tokens, span.from.value_or(-1), span.to,
                           static_cast<int>(span.snapshots.size())});
    for (const auto& [num_tokens, slot] : span.snapshots) key.insert(key.end(), {num_tokens, slot});
  }
  return key;
}

StateSequence put_state_stops(Stream& stream, const StateSpan& span) {
  std::vector<StateStop> stops;
  stops.reserve(span.snapshots.size() + 1);
  for (const auto& [num_tokens, slot] : span.snapshots) stops.push_back({num_tokens, slot});
  stops.push_back({span.num_tokens, span.to});
  return {stream.put_variable(stops), static_cast<int>(stops.size()), span.first_row,
          span.from.value_or(-1)};
}

const StateSequence* put_state_sequences(CudaBackend& backend, std::span<const StateSpan> spans) {
  Stream& stream = backend.stream();
  auto& memo = backend.state<TableMemo<const StateSequence*>>();
  return memo.get(stream, key_of_state_spans(spans), [&] {
    std::vector<StateSequence> sequences;
    sequences.reserve(spans.size());
    for (const StateSpan& span : spans) sequences.push_back(put_state_stops(stream, span));
    return stream.put(sequences);
  });
}

struct ConvPieces {
  const ConvPiece* pieces = nullptr;
  int count = 0;
};

ConvPieces put_conv_pieces(CudaBackend& backend, std::span<const StateSpan> spans, int width) {
  // The first piece overwrites the state, so it must cover every token that reads the state.
  const int piece_tokens = std::max(16, width - 1);
  Stream& stream = backend.stream();
  std::vector<std::int32_t> key = key_of_state_spans(spans);
  key.push_back(piece_tokens);
  return backend.state<TableMemo<ConvPieces>>().get(stream, std::move(key), [&] {
    std::vector<ConvPiece> pieces;
    for (const StateSpan& span : spans) {
      const StateSequence sequence = put_state_stops(stream, span);
      for (int begin = 0; begin < std::max(1, span.num_tokens); begin += piece_tokens) {
        pieces.push_back({sequence, begin, std::min(span.num_tokens, begin + piece_tokens)});
      }
    }
    return ConvPieces{stream.put(pieces), static_cast<int>(pieces.size())};
  });
}

}  // namespace

std::unique_ptr<StateStore> CudaBackend::make_state_store(int num_floats, int num_slots) const {
  return std::make_unique<DeviceStateStore>(*device_, num_floats, num_slots);
}

void CudaBackend::convolve(const ConvOp& op, StateStore& store) {
  const int channels = op.out.cols;
  if (channels == 0) return;
  const auto width = static_cast<int>(op.taps->size_bytes() / sizeof(float)) / channels;
  const auto [pieces, num_pieces] = put_conv_pieces(*this, op.sequences, width);
  stream_.launch("convolve",
                 {{num_pieces, ceil_div(channels, kRecurrentThreads)}, kRecurrentThreads},
                 ConvolveArgs{.x = op.x.data + op.first_column,
                              .taps = values_of(op.taps),
                              .bias = values_of(op.bias),
                              .out = op.out.data,
                              .pieces = pieces,
                              .states = static_cast<DeviceStateStore&>(store).slots(),
                              .x_stride = op.x.cols,
                              .num_channels = channels,
                              .width = width});
  if (op.activation) activate(op.out, *op.activation, {});
}

void CudaBackend::delta_rule(const DeltaOp& op, StateStore& store) {
  const DeltaShape& shape = op.shape;
  const auto& kernels = find_recurrence_kernels(shape.key_dim, "linear attention has keys");
  const int rows = op.qkv.rows;
  const Arena::Scope scope(arena());
  const RecurrenceArgs args{
      .vectors = allocate(rows * 2 * shape.num_key_heads, kernels.padded_dim).data,
      .gates = allocate(rows, 2 * shape.num_value_heads).data,
      .values = op.qkv.data + product(2, shape.key_size()),
      .d = nullptr,
      .out = op.out.data,
      .sequences = put_state_sequences(*this, op.sequences),
      .states = static_cast<DeviceStateStore&>(store).slots(),
      .value_stride = op.qkv.cols,
      .num_rows = rows,
      .num_key_heads = shape.num_key_heads,
      .num_value_heads = shape.num_value_heads,
      .first_head = 0,
      .heads_per_key = shape.num_value_heads / shape.num_key_heads,
      .key_dim = shape.key_dim,
      .padded_dim = kernels.padded_dim,
      .value_dim = shape.value_dim};
  stream_.launch("prepare_delta", warp_for_each_vector(args),
                 PrepareDeltaArgs{.recurrence = args,
                                  .qkv = op.qkv.data,
                                  .a = op.a.data,
                                  .b = op.b.data,
                                  .a_log = values_of(op.a_log) + op.first_head,
                                  .dt_bias = values_of(op.dt_bias) + op.first_head});
  stream_.launch(kernels.delta_rule, warp_for_each_strip(args, op.sequences), args);
}

void CudaBackend::selective_scan(const ScanOp& op, StateStore& store) {
  const ScanShape& shape = op.shape;
  const auto& kernels = find_recurrence_kernels(shape.state_dim, "Mamba layers have states");
  const int rows = op.xbc.rows;
  const int heads = op.out.cols / shape.head_dim;
  const Arena::Scope scope(arena());
  const RecurrenceArgs args{
      .vectors = allocate(rows * 2 * shape.num_groups, kernels.padded_dim).data,
      .gates = allocate(rows, 2 * heads).data,
      .values = op.xbc.data + product(op.first_head, shape.head_dim),
      .d = values_of(op.d) + op.first_head,
      .out = op.out.data,
      .sequences = put_state_sequences(*this, op.sequences),
      .states = static_cast<DeviceStateStore&>(store).slots(),
      .value_stride = op.xbc.cols,
      .num_rows = rows,
      .num_key_heads = shape.num_groups,
      .num_value_heads = heads,
      .first_head = op.first_head,
      .heads_per_key = shape.num_heads / shape.num_groups,
      .key_dim = shape.state_dim,
      .padded_dim = kernels.padded_dim,
      .value_dim = shape.head_dim};
  stream_.launch("prepare_scan", warp_for_each_vector(args),
                 PrepareScanArgs{.recurrence = args,
                                 .bc = op.xbc.data + shape.x_size(),
                                 .dt = op.dt.data + op.first_head,
                                 .a_log = values_of(op.a_log) + op.first_head,
                                 .dt_bias = values_of(op.dt_bias) + op.first_head,
                                 .dt_stride = op.dt.cols,
                                 .min_step = op.min_step,
                                 .max_step = op.max_step});
  stream_.launch(kernels.selective_scan, warp_for_each_strip(args, op.sequences), args);
}

}  // namespace graft::cuda
