#include "backend/cuda/kernels/recurrent.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <vector>

#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/table_memo.h"

namespace graft::cuda {
namespace {

struct DeltaRuleKernel {
  int padded_dim;
  std::string_view name;
};

constexpr std::array kDeltaRuleKernels = {DeltaRuleKernel{32, "delta_rule_32"},
                                          DeltaRuleKernel{128, "delta_rule_128"},
                                          DeltaRuleKernel{256, "delta_rule_256"}};

const DeltaRuleKernel& find_delta_rule_kernel(int key_dim) {
  for (const DeltaRuleKernel& kernel : kDeltaRuleKernels) {
    if (key_dim <= kernel.padded_dim) return kernel;
  }
  throw DeviceError(
      fmt::format("This model's linear attention has keys of {} channels, but the GPU's kernels "
                  "take at most {}. Run it with --device cpu.",
                  key_dim, kDeltaRuleKernels.back().padded_dim));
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
  if (op.x.cols == 0) return;
  const auto width = static_cast<int>(op.taps->size_bytes() / sizeof(float)) / op.x.cols;
  const auto [pieces, num_pieces] = put_conv_pieces(*this, op.sequences, width);
  stream_.launch("convolve",
                 {{num_pieces, ceil_div(op.x.cols, kRecurrentThreads)}, kRecurrentThreads},
                 ConvolveArgs{.x = op.x.data,
                              .taps = values_of(op.taps),
                              .out = op.out.data,
                              .pieces = pieces,
                              .states = static_cast<DeviceStateStore&>(store).slots(),
                              .num_channels = op.x.cols,
                              .width = width});
}

void CudaBackend::delta_rule(const DeltaOp& op, StateStore& store) {
  const DeltaShape& shape = op.shape;
  const DeltaRuleKernel& kernel = find_delta_rule_kernel(shape.key_dim);
  const int num_vectors = op.qkv.rows * 2 * shape.num_key_heads;
  const Arena::Scope scope(arena());
  const DeltaArgs args{.qkv = op.qkv.data,
                       .a = op.a.data,
                       .b = op.b.data,
                       .a_log = values_of(op.a_log) + op.first_head,
                       .dt_bias = values_of(op.dt_bias) + op.first_head,
                       .out = op.out.data,
                       .unit_vectors = allocate(num_vectors, kernel.padded_dim).data,
                       .gates = allocate(op.qkv.rows, 2 * shape.num_value_heads).data,
                       .sequences = put_state_sequences(*this, op.sequences),
                       .states = static_cast<DeviceStateStore&>(store).slots(),
                       .num_rows = op.qkv.rows,
                       .num_key_heads = shape.num_key_heads,
                       .num_value_heads = shape.num_value_heads,
                       .key_dim = shape.key_dim,
                       .padded_dim = kernel.padded_dim,
                       .value_dim = shape.value_dim};
  stream_.launch("prepare_delta", {{ceil_div(num_vectors, kRecurrentWarps)}, kRecurrentThreads},
                 args);
  const Grid strips{static_cast<int>(op.sequences.size()), shape.num_value_heads,
                    ceil_div(shape.value_dim, kStripChannels * kRecurrentWarps)};
  stream_.launch(kernel.name, {strips, kRecurrentThreads}, args);
}

}  // namespace graft::cuda
