#include <algorithm>
#include <vector>

#include "backend/cuda/matmul.h"
#include "backend/cuda/packing.h"
#include "backend/cuda/rows.h"

namespace graft::cuda {
namespace {

PackedWeight pack_for_path(const CanonicalWeight& weight, WeightUse use, Path path) {
  if (path == Path::kPlain) return pack_plain(weight);
  if (use == WeightUse::kAdapterA || use == WeightUse::kAdapterB) return pack_adapter(weight);
  std::optional<PackedWeight> packed = pack_fragments(weight);
  return packed ? std::move(*packed) : pack_plain(weight);
}

// Rounds x to FP16 for the problems with fragment-layout weights, once per distinct column order.
std::vector<HalfRows> round_inputs(Stream& stream, Tensor x, std::span<const LinearOp> ops,
                                   std::span<MatmulProblem> problems) {
  const auto is_waiting = [&](std::size_t i) {
    return problems[i].weight.is_fragments && problems[i].half_cols == 0;
  };
  std::vector<HalfRows> inputs;
  std::vector<std::size_t> sharers;
  for (std::size_t first = 0; first < ops.size(); ++first) {
    if (!is_waiting(first)) continue;
    sharers.clear();
    int begin = x.rows;
    int end = 0;
    int cols = 0;
    for (std::size_t i = first; i < ops.size(); ++i) {
      if (!is_waiting(i) || !share_column_order(*ops[first].weight, *ops[i].weight)) continue;
      sharers.push_back(i);
      begin = std::min(begin, ops[i].first_row);
      end = std::max(end, ops[i].first_row + ops[i].out.rows);
      cols = std::max(cols, problems[i].weight.packed_cols);
    }
    const HalfRows rows =
        round_rows(stream, x.slice(begin, end), cols, problems[first].weight.order);
    for (const std::size_t i : sharers) {
      problems[i].half_x = rows.values + product(ops[i].first_row - begin, cols);
      problems[i].half_scales = rows.scales + (ops[i].first_row - begin);
      problems[i].half_cols = cols;
      problems[i].half_input = static_cast<int>(inputs.size());
      problems[i].half_row = ops[i].first_row - begin;
    }
    inputs.push_back(rows);
  }
  return inputs;
}

}  // namespace

std::unique_ptr<Weight> CudaBackend::make_weight(const CanonicalWeight& weight,
                                                 WeightUse use) const {
  return std::make_unique<DeviceWeight>(*device_, pack_for_path(weight, use, path_));
}

void CudaBackend::linear(Tensor x, std::span<const LinearOp> ops) {
  if (x.rows == 0 || ops.empty()) return;
  const auto has_order = [](const LinearOp& op) { return view_of(*op.weight).order != nullptr; };
  if (ops.size() > kMaxHalfInputs && std::ranges::any_of(ops, has_order)) {
    linear(x, ops.first(kMaxHalfInputs));
    return linear(x, ops.subspan(kMaxHalfInputs));
  }
  MatmulTable table{.num_problems = static_cast<int>(ops.size())};
  std::vector<MatmulProblem> problems;
  std::vector<MatmulSegment> segments;
  problems.reserve(ops.size());
  for (const LinearOp& op : ops) {
    int rank = 0;
    segments.clear();
    for (const LinearSegment& segment : op.segments) {
      rank = std::max(rank, segments.emplace_back(segment_of(segment)).rank);
    }
    problems.push_back({.weight = view_of(*op.weight),
                        .x = x.row(op.first_row),
                        .out = op.out.data,
                        .segments = stream_.put_variable(segments),
                        .num_segments = static_cast<int>(segments.size()),
                        .num_tokens = op.out.rows,
                        .first_scratch_row = table.num_scratch_rows});
    table.bounds.include(problems.back().weight, rank);
    table.max_tokens = std::max(table.max_tokens, op.out.rows);
    table.max_segments = std::max(table.max_segments, problems.back().num_segments);
    if (rank > 0) table.num_scratch_rows += op.out.rows;
  }
  const Arena::Scope scope(arena());
  const std::vector<HalfRows> inputs = round_inputs(stream_, x, ops, problems);
  table.half_inputs = inputs;
  table.problems = stream_.put(problems);
  table.host_copy = problems;
  launch_matmuls(stream_, path_, table);
}

void CudaBackend::gated_linear(Tensor x, std::span<const LinearOp> ops, Tensor gate, Tensor up,
                               Activation activation) {
  linear(x, ops);
  if (up.rows == 0) return activate(gate, activation, up);
  apply_gating(stream_, gate, up, {.activation = activation});
}

}  // namespace graft::cuda
