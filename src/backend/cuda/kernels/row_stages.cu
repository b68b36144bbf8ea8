#include "backend/cuda/kernels/strip.cuh"

namespace graft::cuda {
namespace {

constexpr int kMaxWarps = kMaxRowThreads / kWarpSize;

// The strips of a row that one block has. A single strip stays in registers from stage to stage.
// With more, each thread reads back what it has stored itself.
class BlockRow {
 public:
  GRAFT_DEVICE BlockRow(const float* values, int cols)
      : values_(values),
        cols_(cols),
        is_resident_(cols <= Strip::width() * static_cast<int>(gridDim.y)),
        strip_(static_cast<int>(blockIdx.y), cols) {
    if (is_resident_) strip_.load(values);
  }

  template <class Visit>
  GRAFT_DEVICE void for_each_strip(const Visit& visit) {
    int index = 0;
    do {
      if (!is_resident_) {
        strip_ = Strip(index, cols_);
        strip_.load(values_);
      }
      visit(strip_);
    } while (!is_resident_ && ++index * Strip::width() < cols_);
  }

  // Calls change(strip) for each strip, and stores the result in `out`, which becomes the row.
  template <class Change>
  GRAFT_DEVICE void rewrite(float* out, const Change& change) {
    for_each_strip([&](Strip& strip) {
      change(strip);
      strip.store(out);
    });
    values_ = out;
  }

  [[nodiscard]] GRAFT_DEVICE const float* values() const { return values_; }
  [[nodiscard]] GRAFT_DEVICE int cols() const { return cols_; }

 private:
  const float* values_;
  int cols_;
  bool is_resident_;
  Strip strip_;
};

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
  } else if (activation == Activation::kReluSquared) {
    strip.update([](float x) { return x < 0 ? 0 : x * x; });
  } else {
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

// The bits of the largest magnitude. As integers, those of infinity and NaN are above all others.
GRAFT_DEVICE unsigned largest_magnitude(BlockRow& row) {
  __shared__ unsigned maxima[kMaxWarps];
  unsigned largest = 0;
  row.for_each_strip([&](Strip& strip) {
    strip.for_each_quad([&](int /*col*/, const Strip::Quad& quad) {
#pragma unroll
      for (const float value : quad) largest = max(largest, __float_as_uint(value) & 0x7FFFFFFFU);
    });
  });
  return block_reduce(largest, maxima, [](unsigned a, unsigned b) { return max(a, b); });
}

GRAFT_DEVICE void round_row(BlockRow& row, const RowStagesArgs::Rounding& rounding) {
  constexpr int kFractionBits = 23;
  constexpr int kBias = 127;
  constexpr int kTargetExponent = 13;
  const unsigned largest = largest_magnitude(row);
  const int exponent = static_cast<int>(largest >> kFractionBits);
  const bool is_finite = exponent <= 2 * kBias;
  const int scale_exponent = largest == 0 ? kBias : max(exponent - kTargetExponent, 1);
  const float inverse = __int_as_float((2 * kBias - scale_exponent) << kFractionBits);
  if (threadIdx.x == 0) {
    rounding.scales[blockIdx.x] =
        is_finite ? __int_as_float(scale_exponent << kFractionBits) : not_a_number();
  }

  std::uint16_t* out = row_of(rounding.values, blockIdx.x, rounding.cols);
  const auto store = [&](int col, const Strip::Quad& quad) {
    const Half2 low = to_half2(quad[0] * inverse, quad[1] * inverse);
    const Half2 high = to_half2(quad[2] * inverse, quad[3] * inverse);
    *reinterpret_cast<uint2*>(out + col) = make_uint2(is_finite ? low : 0, is_finite ? high : 0);
  };
  const int first = 4 * static_cast<int>(threadIdx.x);
  const int step = 4 * static_cast<int>(blockDim.x);
  if (rounding.order == nullptr) {
    row.for_each_strip([&](Strip& strip) { strip.for_each_quad(store); });
    for (int col = (row.cols() + 3) / 4 * 4 + first; col < rounding.cols; col += step) {
      *reinterpret_cast<uint2*>(out + col) = make_uint2(0, 0);
    }
    return;
  }
  __syncthreads();  // other threads have stored the columns that this one needs
  for (int col = first; col < rounding.cols; col += step) {
    Strip::Quad quad;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int source = rounding.order[col + j];
      quad[j] = source < 0 ? 0 : row.values()[source];
    }
    store(col, quad);
  }
}

}  // namespace

GRAFT_KERNEL(kMaxRowThreads, 1) run_row_stages(const RowStagesArgs args) {
  float* x = row_of(args.x, blockIdx.x, args.cols);
  BlockRow row(x, args.cols);
  if (args.update.kind != RowUpdate::kNone) update_row(row, x, args.update);
  if (args.norm.out != nullptr) normalize_row(row, args.norm);
  if (args.rounding.values != nullptr) round_row(row, args.rounding);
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
