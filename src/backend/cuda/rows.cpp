#include "backend/cuda/rows.h"

#include <algorithm>
#include <array>
#include <cassert>
#include <limits>
#include <vector>

#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/kernels/rows.h"

namespace graft::cuda {
namespace {

constexpr std::string_view kRowStagesKernel = "run_row_stages";

// The fewest threads, in whole warps and up to `max_threads`, that hold a row in one strip.
int threads_for_row(int cols, int max_threads) {
  return std::clamp(round_up(ceil_div(cols, kStripColsPerThread), 32), 32, max_threads);
}

// The launch shape for element-wise work, which spreads a wide row over many SMs.
LaunchShape block_for_each_strip(int rows, int cols) {
  const int num_threads = threads_for_row(cols, 128);
  return {{rows, ceil_div(cols, num_threads * kStripColsPerThread)}, num_threads};
}

void launch_row_stages(Stream& stream, const RowStagesArgs& args) {
  const bool sums = args.norm.out != nullptr || args.rounding.values != nullptr;
  stream.launch(kRowStagesKernel,
                (sums ? block_for_each_row : block_for_each_strip)(args.rows, args.cols), args,
                Start::kEarly);
}

// Whether any tensor of `stages` overlaps `output`. A tensor that starts at `twin` is exempt.
template <class T>
bool stages_overlap(const RowStagesArgs& stages, std::span<T> output, const float* twin = nullptr) {
  const auto begin = reinterpret_cast<std::uintptr_t>(output.data());
  const std::array<const float*, 3> tensors{stages.x, stages.update.operand, stages.norm.out};
  return std::ranges::any_of(tensors, [&](const float* tensor) {
    const auto start = reinterpret_cast<std::uintptr_t>(tensor);
    return tensor != nullptr && tensor != twin && start < begin + output.size_bytes() &&
           begin < start + product(stages.rows, stages.cols, sizeof(float));
  });
}

// Returns the arguments to which the caller adds a new stage that reads x. If the latest launch is
// a run_row_stages that produces x and may_join(its arguments) is true, that launch is dropped and
// its stages are returned, to be fused. Otherwise the result has no stages.
//
// Thread blocks run in any order, and the arena may have reused an earlier stage's input for the
// new stage's output. So may_join must check that no block would overwrite what another uses.
template <class MayJoin>
RowStagesArgs stages_before(Stream& stream, Tensor x, const MayJoin& may_join) {
  const auto last = stream.last_launch<RowStagesArgs>(kRowStagesKernel);
  if (last && last->rounding.values == nullptr && last->rows == x.rows && last->cols == x.cols &&
      (last->norm.out != nullptr ? last->norm.out : last->x) == x.data && may_join(*last)) {
    stream.drop_last_launch();
    return *last;
  }
  return {x.data, x.rows, x.cols};
}

void launch_row_norm(Stream& stream, Tensor x, const RowStagesArgs::Norm& norm) {
  RowStagesArgs args = stages_before(stream, x, [&](const RowStagesArgs& last) {
    return last.norm.out == nullptr &&
           !stages_overlap(last, std::span(norm.out, product(x.rows, x.cols)), norm.out);
  });
  args.norm = norm;
  launch_row_stages(stream, args);
}

void launch_row_copy(Stream& stream, IndexedRows x, IndexedRows out, int rows, int cols) {
  stream.launch("map_rows", block_for_each_strip(rows, cols), MapRowsArgs{x, out, cols});
}

void launch_map_in_place(Stream& stream, Tensor x, MapRowsArgs args) {
  args.x = args.out = {x.data, x.cols};
  args.cols = x.cols;
  stream.launch("map_rows", block_for_each_strip(x.rows, x.cols), args);
}

}  // namespace

LaunchShape block_for_each_row(int rows, int cols) {
  return {{rows}, threads_for_row(cols, kMaxRowThreads)};
}

HalfRows round_rows(Stream& stream, Tensor x, int cols, const std::int32_t* order) {
  assert(cols % 8 == 0 && (order != nullptr || cols >= x.cols));
  const std::size_t count = product(x.rows, cols);
  const std::span values(stream.arena().allocate<std::uint16_t>(count), count);
  const std::span scales(stream.arena().allocate<float>(x.rows), product(x.rows));
  RowStagesArgs args = stages_before(stream, x, [&](const RowStagesArgs& last) {
    return !stages_overlap(last, values) && !stages_overlap(last, scales);
  });
  args.rounding = {values.data(), scales.data(), order, cols};
  launch_row_stages(stream, args);
  return {values.data(), scales.data(), cols, x.rows};
}

void apply_gating(Stream& stream, Tensor gate, Tensor up, const Gating& gating) {
  const RowStagesArgs::Update update{RowUpdate::kGate, gating.activation,
                                     gating.limit.value_or(std::numeric_limits<float>::infinity()),
                                     gating.up_offset, up.rows > 0 ? up.data : nullptr};
  launch_row_stages(stream, {gate.data, gate.rows, gate.cols, update});
}

void mix_device_rows(Stream& stream, Tensor x, const int* rows, const float* weights, int count,
                     Tensor out) {
  stream.launch("mix_rows", block_for_each_strip(out.rows, out.cols),
                MixRowsArgs{x.data, rows, weights, out.data, count, out.cols});
}

void CudaBackend::add_to(Tensor x, Tensor addend) {
  launch_row_stages(stream_,
                    {x.data, x.rows, x.cols, {.kind = RowUpdate::kAdd, .operand = addend.data}});
}

void CudaBackend::activate(Tensor x, Activation activation, Tensor multiplier) {
  apply_gating(stream_, x, multiplier, {activation});
}

void CudaBackend::rms_norm(Tensor x, const Vector& weight, float eps, Tensor out) {
  launch_row_norm(stream_, x, {.out = out.data, .weight = values_of(&weight), .eps = eps});
}

void CudaBackend::rms_norm_by_segment(Tensor x, std::span<const VectorSegment> weights, float eps,
                                      Tensor out) {
  if (weights.size() == 1) return rms_norm(x, *weights.front().vector, eps, out);
  std::vector<NormSegment> segments;
  for (const VectorSegment& each : weights) segments.push_back({values_of(each.vector), each.end});
  const NormSegments all{stream_.put_variable(segments), static_cast<int>(segments.size())};
  launch_row_norm(stream_, x,
                  {.out = out.data, .by_segment = stream_.put(std::array{all}), .eps = eps});
}

void CudaBackend::center(Tensor x, Tensor out) {
  stream_.launch("center_rows", block_for_each_row(x.rows, x.cols),
                 CenterRowsArgs{x.data, out.data, x.cols});
}

void CudaBackend::gather_rows(Tensor x, std::span<const int> rows, Tensor out) {
  launch_row_copy(stream_, {x.data, x.cols, stream_.put(rows)}, {out.data, out.cols}, out.rows,
                  x.cols);
}

void CudaBackend::scatter_rows(Tensor x, std::span<const int> rows, Tensor out) {
  launch_row_copy(stream_, {x.data, x.cols}, {out.data, out.cols, stream_.put(rows)}, x.rows,
                  x.cols);
}

void CudaBackend::mix_rows(Tensor x, std::span<const int> rows, std::span<const float> weights,
                           Tensor out) {
  if (out.rows == 0) return;
  mix_device_rows(stream_, x, stream_.put(rows), stream_.put(weights),
                  static_cast<int>(rows.size() / out.rows), out);
}

void CudaBackend::transpose_rows(Tensor x, int num_groups, Tensor out) {
  stream_.launch("transpose_rows", block_for_each_strip(x.rows, x.cols),
                 TransposeRowsArgs{x.data, out.data, x.cols, out.cols, num_groups});
}

void CudaBackend::copy_columns(Tensor x, int first, Tensor out) {
  launch_row_copy(stream_, {x.data + first, x.cols}, {out.data, out.cols}, out.rows, out.cols);
}

void CudaBackend::place_columns(Tensor x, int first, Tensor out) {
  launch_row_copy(stream_, {x.data, x.cols}, {out.data + first, out.cols}, x.rows, x.cols);
}

void CudaBackend::scatter_columns(Tensor x, std::span<const int> cols, Tensor out) {
  stream_.launch("scatter_columns", block_for_each_strip(x.rows, x.cols),
                 ScatterColumnsArgs{x.data, stream_.put(cols), out.data, x.cols, out.cols});
}

void CudaBackend::scale(Tensor x, float factor) {
  launch_map_in_place(stream_, x, {.map = RowMap::kScale, .factor = factor});
}

void CudaBackend::scale_rows(Tensor x, Tensor factors) {
  launch_map_in_place(stream_, x,
                      {.map = RowMap::kScaleRows, .operand = factors.data, .operand_stride = 1});
}

void CudaBackend::scale_columns(Tensor x, const Vector& factors) {
  const bool is_one_value = factors.size_bytes() == sizeof(float);
  launch_map_in_place(stream_, x,
                      {.map = is_one_value ? RowMap::kScaleRows : RowMap::kScaleColumns,
                       .operand = values_of(&factors)});
}

void CudaBackend::shift_columns(Tensor x, const Vector& addends) {
  launch_map_in_place(stream_, x, {.map = RowMap::kShiftColumns, .operand = values_of(&addends)});
}

void CudaBackend::clamp(Tensor x, float low, float high) {
  launch_map_in_place(stream_, x, {.map = RowMap::kClamp, .low = low, .high = high});
}

}  // namespace graft::cuda
