#include "backend/cuda/kernels/block_row.cuh"
#include "backend/cuda/kernels/overlap.cuh"

namespace graft::cuda {
namespace {

GRAFT_DEVICE void activate(Strip& strip, Activation activation) {
  constexpr float kSqrtHalf = 0.70710678F;
  constexpr float kSqrtTwoOverPi = 0.79788456F;
  if (activation == Activation::kGelu) {
    strip.update([](float x) { return 0.5F * x * erfcf(-x * kSqrtHalf); });
  } else if (activation == Activation::kGeluTanh) {
    strip.update([](float x) {
      return 0.5F * x * (1 + tanhf(kSqrtTwoOverPi * fmaf(0.044715F * x * x, x, x)));
    });
  } else if (activation == Activation::kTanh) {
    strip.update([](float x) { return tanhf(x); });
  } else if (activation == Activation::kRelu) {
    strip.update([](float x) { return x < 0 ? 0 : x; });
  } else if (activation == Activation::kReluSquared) {
    strip.update([](float x) { return x < 0 ? 0 : x * x; });
  } else if (activation != Activation::kIdentity) {
    const float slope = activation == Activation::kQuickGelu ? 1.702F : 1.0F;
    const bool is_sigmoid = activation == Activation::kSigmoid;
    strip.update([=](float x) { return (is_sigmoid ? 1 : x) / (1 + expf(-slope * x)); });
  }
}

GRAFT_DEVICE void update_row(BlockRow& row, float* x, const RowStagesArgs::Update& update) {
  const bool has_operand = update.operand != nullptr;
  row.rewrite(x, [&](Strip& strip) {
    Strip operand(0, 0);
    if (has_operand) operand = strip.beside(row_of(update.operand, blockIdx.x, row.cols()));
    if (update.kind == RowUpdate::kAdd) {
      strip.update(operand, [](float value, float addend) { return value + addend; });
      return;
    }
    strip.update([&](float gate) { return update.limit < gate ? update.limit : gate; });
    activate(strip, update.activation);
    if (!has_operand) return;
    strip.update(operand, [&](float gate, float up) {
      return gate * (clamped(up, -update.limit, update.limit) + update.up_offset);
    });
  });
}

GRAFT_DEVICE const float* find_weight(const NormSegments& all, int row) {
  int low = 0;
  for (int high = all.count - 1; low < high;) {
    const int middle = (low + high) / 2;
    if (row < all.segments[middle].end) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return all.segments[low].weight;
}

GRAFT_DEVICE void normalize_row(BlockRow& row, const RowStagesArgs::Norm& norm) {
  __shared__ float sums[kMaxWarps];
  const float* weight = norm.by_segment ? find_weight(*norm.by_segment, blockIdx.x) : norm.weight;
  float sum = 0;
  row.for_each_strip([&](Strip& strip) {
    strip.for_each_quad([&](int /*col*/, const Strip::Quad& quad) {
#pragma unroll
      for (const float value : quad) sum = fmaf(value, value, sum);
    });
  });
  sum = block_reduce(sum, sums, [](float a, float b) { return a + b; });
  const float factor = 1 / sqrtf(sum / static_cast<float>(row.cols()) + norm.eps);
  row.rewrite(row_of(norm.out, blockIdx.x, row.cols()), [&](Strip& strip) {
    strip.update(strip.beside(weight), [=](float x, float gain) { return gain * (x * factor); });
  });
}

}  // namespace

GRAFT_KERNEL(kMaxRowThreads, 1) run_row_stages(const RowStagesArgs args) {
  allow_next_kernel();
  if (args.norm.weight != nullptr && blockIdx.x == 0) {
    const int col = threadIdx.x * kStripColsPerThread;
    if (col < args.cols) prefetch_to_l2(args.norm.weight + col);
  }
  wait_for_earlier_kernels();
  float* x = row_of(args.x, blockIdx.x, args.cols);
  BlockRow row(x, args.cols);
  if (args.update.kind != RowUpdate::kNone) update_row(row, x, args.update);
  if (args.norm.out != nullptr) normalize_row(row, args.norm);
  if (const auto& [values, scales, order, cols] = args.rounding; values != nullptr) {
    round_row(row, {row_of(values, blockIdx.x, cols), scales + blockIdx.x, order, cols});
  }
}

GRAFT_KERNEL(kMaxRowThreads, 1) center_rows(const CenterRowsArgs args) {
  __shared__ float sums[kMaxWarps];
  BlockRow row(row_of(args.x, blockIdx.x, args.cols), args.cols);
  float sum = 0;
  row.for_each_strip([&](Strip& strip) {
    strip.for_each_quad([&](int /*col*/, const Strip::Quad& quad) {
      sum += (quad[0] + quad[1]) + (quad[2] + quad[3]);
    });
  });
  sum = block_reduce(sum, sums, [](float a, float b) { return a + b; });
  const float mean = sum / static_cast<float>(args.cols);
  row.rewrite(row_of(args.out, blockIdx.x, args.cols),
              [=](Strip& strip) { strip.update([=](float x) { return x - mean; }); });
}

}  // namespace graft::cuda
