#include "backend/host/host_backend.h"

#include <cmath>
#include <utility>

namespace graft {
namespace {

struct HostVector final : Vector {
  explicit HostVector(std::vector<float> all) : values(std::move(all)) {}
  [[nodiscard]] std::size_t size_bytes() const override { return values.size() * sizeof(float); }

  std::vector<float> values;
};

// Stays in its file: few of its rows are ever read.
class HostEmbeddingTable final : public EmbeddingTable {
 public:
  explicit HostEmbeddingTable(CanonicalWeight weight) : weight_(std::move(weight)) {}
  [[nodiscard]] std::size_t size_bytes() const override { return resident_bytes(weight_); }

  void look_up(std::span<const TokenId> tokens, Tensor out) const {
    for (int i = 0; i < out.rows; ++i) {
      dequantize_row(weight_, tokens[i], {out.row(i), product(out.cols)});
      // The system maps many pages around each one that is read, and would soon map them all.
      constexpr int kRowsPerRelease = 64;
      if (++rows_read_ % kRowsPerRelease == 0) release_file_pages(weight_, 0, weight_.rows);
    }
  }

 private:
  CanonicalWeight weight_;
  mutable std::size_t rows_read_ = 0;
};

}  // namespace

std::span<const float> values_of(const Vector& vector) {
  return static_cast<const HostVector&>(vector).values;
}

void apply_gain_and_bias(const LinearSegment& segment, int first, std::span<const float> sums,
                         float* out) {
  if (out != sums.data()) std::ranges::copy(sums, out);
  if (segment.gain != nullptr) {
    const float* gain = values_of(*segment.gain).data() + first;
    for (std::size_t i = 0; i < sums.size(); ++i) out[i] *= gain[i];
  }
  if (segment.bias != nullptr) {
    const float* bias = values_of(*segment.bias).data() + first;
    for (std::size_t i = 0; i < sums.size(); ++i) out[i] += bias[i];
  }
}

HostBackend::HostBackend(ThreadPool& pool, LogitsMath math)
    : pool_(pool), samplers_(pool.num_threads(), Sampler(math)) {}

std::unique_ptr<EmbeddingTable> HostBackend::make_embedding_table(
    const CanonicalWeight& weight) const {
  return std::make_unique<HostEmbeddingTable>(weight);
}

std::unique_ptr<Vector> HostBackend::make_vector(std::vector<float> values) const {
  return std::make_unique<HostVector>(std::move(values));
}

void HostBackend::embed(const EmbeddingTable& table, std::span<const TokenId> tokens, Tensor out) {
  static_cast<const HostEmbeddingTable&>(table).look_up(tokens, out);
}

void HostBackend::gather_rows(Tensor x, std::span<const int> rows, Tensor out) {
  for_each_row(out, [&](int row) { std::copy_n(x.row(rows[row]), x.cols, out.row(row)); });
}

void HostBackend::scatter_columns(Tensor x, std::span<const int> cols, Tensor out) {
  for_each_row(x, [&](int row) {
    for (int i = 0; i < x.cols; ++i) out.row(row)[cols[i]] = x.row(row)[i];
  });
}

void HostBackend::scale_columns(Tensor x, const Vector& factors) {
  for_each_row(x, [&](int row) {
    std::transform(x.row(row), x.row(row + 1), values_of(factors).begin(), x.row(row),
                   std::multiplies<>());
  });
}

void HostBackend::rope_angles(std::span<const int> positions, const Vector& frequencies,
                              float factor, Tensor out) {
  const auto values = values_of(frequencies);
  for_each_row(out, [&](int row) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      // In float32, as transformers has it: a model has learnt this rounding.
      const float angle = static_cast<float>(positions[row]) * values[i];
      out.row(row)[i] = std::cos(angle) * factor;
      out.row(row)[values.size() + i] = std::sin(angle) * factor;
    }
  });
}

void HostBackend::rotate(Tensor x, int head_dim, Tensor angles) {
  const int half = angles.cols / 2;
  for_each_row(x, [&](int row) {
    const float* cos = angles.row(row);
    const float* sin = cos + half;
    for (float* head = x.row(row); head != x.row(row + 1); head += head_dim) {
      for (int i = 0; i < half; ++i) {
        const float first = head[i];
        const float second = head[half + i];
        head[i] = first * cos[i] - second * sin[i];
        head[half + i] = second * cos[i] + first * sin[i];
      }
    }
  });
}

void HostBackend::add_to(Tensor x, Tensor addend) {
  for_each_row(x, [&](int row) {
    std::transform(x.row(row), x.row(row + 1), addend.row(row), x.row(row), std::plus<>());
  });
}

std::vector<Sampled> HostBackend::sample(Tensor logits, std::span<const SampleOp> ops) {
  std::vector<Sampled> results(ops.size());
  pool_.run(logits.rows, [&](int row, int thread) {
    results[row] = samplers_[thread].sample({logits.row(row), product(logits.cols)}, ops[row]);
  });
  return results;
}

}  // namespace graft
