#pragma once

#include <cmath>
#include <optional>
#include <vector>

#include "support.h"

namespace graft::test {

// The adapter, gain and bias of tokens [begin, end), independent of any backend.
struct SegmentSpec {
  int begin = 0;
  int end = 0;
  std::optional<CanonicalWeight> a;
  std::optional<CanonicalWeight> b;
  float scale = 0.0F;
  std::vector<float> gain;
  std::vector<float> bias;
  int first_output = 0;
};

inline SegmentSpec random_adapter(int begin, int end, const CanonicalWeight& base, Form form,
                                  int rank, Random& random) {
  return {begin, end, random_dense(form, rank, base.cols, random),
          random_dense(form, base.rows, rank, random), 0.3F};
}

// A linear layer on a backend. Its segments cover all tokens, and a run may take any range of them.
class Layer {
 public:
  Layer(Backend& backend, const CanonicalWeight& weight, const std::vector<SegmentSpec>& segments,
        WeightUse use = WeightUse::kLayer)
      : backend_(backend), weight_(backend.make_weight(weight, use)) {
    for (const SegmentSpec& spec : segments) {
      segments_.push_back({spec.begin, spec.end, make(spec.a, WeightUse::kAdapterA),
                           make(spec.b, WeightUse::kAdapterB), spec.scale, make(spec.gain),
                           make(spec.bias), spec.first_output});
    }
  }

  [[nodiscard]] const Weight& weight() const { return *weight_; }

  // For tokens from `first` on, as many as `out` has rows.
  [[nodiscard]] LinearOp op(int first, Tensor out) const {
    LinearOp op{weight_.get(), out};
    for (LinearSegment segment : segments_) {
      segment.begin = std::clamp(segment.begin - first, 0, out.rows);
      segment.end = std::clamp(segment.end - first, 0, out.rows);
      if (segment.begin < segment.end) op.segments.push_back(segment);
    }
    return op;
  }

  // `x` holds the tokens from `first` on.
  [[nodiscard]] std::vector<float> run(std::span<const float> x, int first = 0) const {
    const int num_tokens = static_cast<int>(x.size()) / weight_->cols();
    const Operand in(backend_, num_tokens, weight_->cols(), x);
    const Operand out(backend_, num_tokens, weight_->rows());
    backend_.linear(in.tensor(), std::array{op(first, out.tensor())});
    return out.read();
  }

 private:
  const Weight* make(const std::optional<CanonicalWeight>& weight, WeightUse use) {
    return weight ? parts_.emplace_back(backend_.make_weight(*weight, use)).get() : nullptr;
  }
  const Vector* make(const std::vector<float>& values) {
    return values.empty() ? nullptr : vectors_.emplace_back(backend_.make_vector(values)).get();
  }

  Backend& backend_;
  std::unique_ptr<Weight> weight_;
  std::vector<std::unique_ptr<Weight>> parts_;
  std::vector<std::unique_ptr<Vector>> vectors_;
  std::vector<LinearSegment> segments_;
};

inline std::span<const float> rows_in(const std::vector<float>& values, int cols, int begin,
                                      int end) {
  return std::span(values).subspan(product(begin, cols), product(end - begin, cols));
}

// An expected value in double precision, with the error allowed to a kernel path.
struct Bounded {
  double value = 0;
  double error = 0;
};

// The bound on the relative error of each term of a matmul's sums.
inline double term_error(cuda::Path path, const CanonicalWeight& weight) {
  // The roundings of a float32 sum have no common sign, and stay below 32 ulps of the sum of the
  // terms' magnitudes. The CPU's kernels are held to the same figure.
  constexpr double kSums = 2e-6;
  if (path == cuda::Path::kPlain) return kSums;
  // x and the weight are rounded to FP16. So is a scale, and so is a codebook's entry.
  const int num_roundings =
      weight.is_dense() ? 2 : 3 + (std::holds_alternative<CodebookForm>(weight.form) ? 1 : 0);
  return num_roundings * 0x1p-11 + kSums;
}

inline std::vector<Bounded> times(cuda::Path path, const CanonicalWeight& weight,
                                  const std::vector<Bounded>& x) {
  const double relative = term_error(path, weight);
  std::vector<Bounded> out(weight.rows);
  std::vector<float> row(weight.cols);
  for (int n = 0; n < weight.rows; ++n) {
    dequantize_row(weight, n, row);
    for (int k = 0; k < weight.cols; ++k) {
      const double term = row[k] * x[k].value;
      out[n].value += term;
      out[n].error += std::abs(term) * relative + std::abs(row[k]) * x[k].error;
    }
  }
  return out;
}

// Compares with the layer's definition.
inline void expect_layer(std::span<const float> actual, cuda::Path path,
                         const CanonicalWeight& weight, const std::vector<SegmentSpec>& segments,
                         const std::vector<float>& x) {
  for (const SegmentSpec& spec : segments) {
    for (int t = spec.begin; t < spec.end; ++t) {
      std::vector<Bounded> in;
      for (const float value : rows_in(x, weight.cols, t, t + 1)) in.push_back({value, 0});
      const std::vector<Bounded> base = times(path, weight, in);
      const std::vector<Bounded> delta = spec.a ? times(path, *spec.b, times(path, *spec.a, in))
                                                : std::vector<Bounded>(weight.rows);
      for (int n = 0; n < weight.rows; ++n) {
        const double gain = spec.gain.empty() ? 1 : spec.gain[spec.first_output + n];
        const double bias = spec.bias.empty() ? 0 : spec.bias[spec.first_output + n];
        const double exact = gain * (base[n].value + spec.scale * delta[n].value) + bias;
        const double error = std::abs(gain) * (base[n].error + spec.scale * delta[n].error);
        ASSERT_NEAR(actual[product(t, weight.rows) + n], exact, error + std::abs(exact) * 0x1p-24)
            << "token " << t << ", output " << n;
      }
    }
  }
}

// Every tuning of the matmul. The plain kernel does not round its tile size, and has no split-K.
inline std::vector<cuda::Tuning> matmul_variants() {
  std::vector<cuda::Tuning> variants;
  for (const int tile_tokens : {8, 16, 32, 64, 128}) {
    for (const bool splits : {false, true}) {
      variants.push_back({.tile_tokens = tile_tokens, .split_k = splits});
    }
  }
  return variants;
}

}  // namespace graft::test
