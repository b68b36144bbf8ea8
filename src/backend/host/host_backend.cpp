#include "backend/host/host_backend.h"

#include <array>
#include <cmath>
#include <numeric>
#include <utility>

#include "backend/host/embedding_table.h"
#include "base/repeatable_math.h"

namespace graft {
namespace {

struct HostVector final : Vector {
  explicit HostVector(std::vector<float> all) : values(std::move(all)) {}
  [[nodiscard]] std::size_t size_bytes() const override { return values.size() * sizeof(float); }

  std::vector<float> values;
  mutable std::vector<float> transposed;  // empty until transposed_values_of() is called
};

class HostTensor final : public OwnedTensor {
 public:
  HostTensor(int rows, int cols)
      : values_(std::make_unique_for_overwrite<float[]>(product(rows, cols))),
        view_{values_.get(), rows, cols} {}

  [[nodiscard]] std::size_t size_bytes() const override {
    return product(view_.rows, view_.cols, sizeof(float));
  }
  [[nodiscard]] Tensor view() const override { return view_; }

 private:
  std::unique_ptr<float[]> values_;
  Tensor view_;
};

template <class T>
Pending<T> ready(T result) {
  return [result = std::move(result)]() mutable { return std::move(result); };
}

}  // namespace

float dot(const float* a, const float* b, int count) {
  constexpr int kSums = 16;
  std::array<float, kSums> sums{};
  int i = 0;
  for (; i + kSums <= count; i += kSums) {
    for (int j = 0; j < kSums; ++j) sums[j] += a[i + j] * b[i + j];
  }
  return std::inner_product(a + i, a + count, b + i,
                            std::accumulate(sums.begin(), sums.end(), 0.0F));
}

std::span<const float> values_of(const Vector& vector) {
  return static_cast<const HostVector&>(vector).values;
}

std::span<const float> transposed_values_of(const Vector& vector, int rows) {
  const auto& host = static_cast<const HostVector&>(vector);
  if (host.transposed.empty()) {
    const std::size_t cols = host.values.size() / rows;
    host.transposed.resize(host.values.size());
    for (std::size_t i = 0; i < host.values.size(); ++i) {
      host.transposed[i % cols * rows + i / cols] = host.values[i];
    }
  }
  return host.transposed;
}

HostBackend::HostBackend(ThreadPool& pool, LogitsMath math, const RecurrentKernels& recurrent)
    : pool_(pool), samplers_(pool.num_threads(), Sampler(math)), recurrent_(recurrent) {}

std::unique_ptr<EmbeddingTable> HostBackend::make_embedding_table(
    const CanonicalWeight& weight) const {
  return std::make_unique<HostEmbeddingTable>(weight);
}

std::unique_ptr<Vector> HostBackend::make_vector(std::vector<float> values) const {
  return std::make_unique<HostVector>(std::move(values));
}

std::unique_ptr<OwnedTensor> HostBackend::allocate_owned(int rows, int cols) {
  return std::make_unique<HostTensor>(rows, cols);
}

std::vector<TokenId> HostBackend::fill_in_slots(std::span<const TokenId> tokens) const {
  std::vector<TokenId> known(tokens.size());
  std::ranges::transform(tokens, known.begin(),
                         [&](TokenId token) { return token < 0 ? token_slots_[~token] : token; });
  return known;
}

void HostBackend::embed(const EmbeddingTable& table, std::span<const TokenId> tokens, Tensor out) {
  static_cast<const HostEmbeddingTable&>(table).look_up(fill_in_slots(tokens), out);
}

void HostBackend::gather_rows(Tensor x, std::span<const int> rows, Tensor out) {
  for_each_row(out, [&](int row) { std::copy_n(x.row(rows[row]), x.cols, out.row(row)); });
}

void HostBackend::scatter_rows(Tensor x, std::span<const int> rows, Tensor out) {
  for_each_row(x, [&](int row) { std::copy_n(x.row(row), x.cols, out.row(rows[row])); });
}

void HostBackend::mix_rows(Tensor x, std::span<const int> rows, std::span<const float> weights,
                           Tensor out) {
  for_each_row(out, [&](int row) {
    const std::size_t count = rows.size() / out.rows;
    float* sums = out.row(row);
    std::fill_n(sums, out.cols, 0.0F);
    for (std::size_t j = row * count; j < (row + 1) * count; ++j) {
      const float* values = x.row(rows[j]);
      const float weight = weights[j];
      for (int i = 0; i < out.cols; ++i) sums[i] += weight * values[i];
    }
  });
}

void HostBackend::transpose_rows(Tensor x, int num_groups, Tensor out) {
  const int group_rows = x.rows / num_groups;
  for_each_row(x, [&](int row) {
    std::copy_n(x.row(row), x.cols, out.row(row % group_rows * num_groups + row / group_rows));
  });
}

void HostBackend::copy_columns(Tensor x, int first, Tensor out) {
  for_each_row(out, [&](int row) { std::copy_n(x.row(row) + first, out.cols, out.row(row)); });
}

void HostBackend::place_columns(Tensor x, int first, Tensor out) {
  for_each_row(x, [&](int row) { std::copy_n(x.row(row), x.cols, out.row(row) + first); });
}

void HostBackend::scatter_columns(Tensor x, std::span<const int> cols, Tensor out) {
  for_each_row(x, [&](int row) {
    for (int i = 0; i < x.cols; ++i) out.row(row)[cols[i]] = x.row(row)[i];
  });
}

void HostBackend::scale(Tensor x, float factor) {
  update(x, [=](float value, int /*row*/, int /*col*/) { return value * factor; });
}

void HostBackend::scale_rows(Tensor x, Tensor factors) {
  update(x, [&](float value, int row, int /*col*/) { return value * factors.data[row]; });
}

void HostBackend::scale_columns(Tensor x, const Vector& factors) {
  const auto values = values_of(factors);
  if (values.size() == 1) return scale(x, values.front());
  update(x, [&](float value, int /*row*/, int col) { return value * values[col]; });
}

void HostBackend::shift_columns(Tensor x, const Vector& addends) {
  const auto values = values_of(addends);
  update(x, [&](float value, int /*row*/, int col) { return value + values[col]; });
}

void HostBackend::add_to(Tensor x, Tensor addend) {
  update(x, [&](float value, int row, int col) { return value + addend.row(row)[col]; });
}

void HostBackend::clamp(Tensor x, float low, float high) {
  update(x, [=](float value, int /*row*/, int /*col*/) {
    return std::min(std::max(value, low), high);
  });
}

Pending<std::vector<float>> HostBackend::read_later(Tensor x) {
  return ready(std::vector<float>(x.data, x.row(x.rows)));
}

void HostBackend::center(Tensor x, Tensor out) {
  for_each_row(x, [&](int row) {
    const auto mean = static_cast<float>(std::reduce(x.row(row), x.row(row + 1), 0.0) / x.cols);
    std::transform(x.row(row), x.row(row + 1), out.row(row), [=](float v) { return v - mean; });
  });
}

void HostBackend::rope_angles(std::span<const Position> positions, const Vector& frequencies,
                              std::span<const int> axes, float factor, Tensor out) {
  const auto values = values_of(frequencies);
  for_each_row(out, [&](int row) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      // Compute the angle in float32, as transformers does: models were trained with this rounding.
      const float angle =
          static_cast<float>(positions[row][axes.empty() ? 0 : axes[i]]) * values[i];
      const auto [sin, cos] = repeatable::sin_cos(angle);
      out.row(row)[i] = cos * factor;
      out.row(row)[values.size() + i] = sin * factor;
    }
  });
}

void HostBackend::rotate(Tensor x, const Rotation& rotation, Tensor angles) {
  const int count = angles.cols / 2;
  for_each_row(x, [&](int row) {
    const float* cos = angles.row(row);
    const float* sin = cos + count;
    const auto turn = [&](int i, float& first, float& second) {
      const float old_first = first;
      first = old_first * cos[i] - second * sin[i];
      second = second * cos[i] + old_first * sin[i];
    };
    for (int col = rotation.first_channel; col < x.cols; col += rotation.head_dim) {
      float* head = x.row(row) + col;
      if (rotation.pairs_neighbours) {
        for (int i = 0; i < count; ++i, head += 2) turn(i, head[0], head[1]);
      } else {
        for (int i = 0; i < count; ++i) turn(i, head[i], head[count + i]);
      }
    }
  });
}

Pending<std::vector<Sampled>> HostBackend::sample(Tensor logits, std::span<const SampleOp> ops) {
  std::vector<Sampled> results(ops.size());
  pool_.run(logits.rows, [&](int row, int thread) {
    SampleOp op = ops[row];
    std::vector<TokenId> output;
    if (!op.output.empty() && op.output.back() < 0) op.output = output = fill_in_slots(op.output);
    results[row] = samplers_[thread].sample({logits.row(row), product(logits.cols)}, op);
    if (op.token_slot) token_slots_[*op.token_slot] = results[row].token.token_id;
  });
  return ready(std::move(results));
}

}  // namespace graft
