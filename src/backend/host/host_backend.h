#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "backend/host/sampler.h"
#include "base/thread_pool.h"

namespace graft {

// What the backends that compute in ordinary memory share: the ops that need no tuning.
class HostBackend : public Backend {
 public:
  [[nodiscard]] std::unique_ptr<EmbeddingTable> make_embedding_table(
      const CanonicalWeight& weight) const final;
  [[nodiscard]] std::unique_ptr<Vector> make_vector(std::vector<float> values) const final;

  Arena& arena() final { return arena_; }

  void embed(const EmbeddingTable& table, std::span<const TokenId> tokens, Tensor out) final;
  void gather_rows(Tensor x, std::span<const int> rows, Tensor out) final;
  void scatter_columns(Tensor x, std::span<const int> cols, Tensor out) final;
  void scale_columns(Tensor x, const Vector& factors) final;
  std::vector<float> read(Tensor x) final { return {x.data, x.row(x.rows)}; }
  void rope_angles(std::span<const int> positions, const Vector& frequencies, float factor,
                   Tensor out) final;
  void rotate(Tensor x, int head_dim, Tensor angles) final;
  void add_to(Tensor x, Tensor addend) final;
  std::vector<Sampled> sample(Tensor logits, std::span<const SampleOp> ops) final;

 protected:
  HostBackend(ThreadPool& pool, LogitsMath math);

  ThreadPool& pool() { return pool_; }

  // Calls work(row) for each row, on several threads if there is enough to share.
  template <class Work>
  void for_each_row(Tensor x, const Work& work) {
    constexpr int kValuesPerTask = 16384;
    const int rows_per_task = std::max(1, kValuesPerTask / x.cols);
    pool_.run(ceil_div(x.rows, rows_per_task), [&](int task, int /*thread*/) {
      const int end = std::min(x.rows, (task + 1) * rows_per_task);
      for (int row = task * rows_per_task; row < end; ++row) work(row);
    });
  }

 private:
  ThreadPool& pool_;
  Arena arena_;
  std::vector<Sampler> samplers_;  // one for each thread
};

// The values of a vector that a HostBackend made.
std::span<const float> values_of(const Vector& vector);

// out = gain * sums + bias, for the outputs from `first` on. `out` may be `sums`.
void apply_gain_and_bias(const LinearSegment& segment, int first, std::span<const float> sums,
                         float* out);

}  // namespace graft
