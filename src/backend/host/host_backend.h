#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "backend/host/recurrent_tasks.h"
#include "backend/host/sampler.h"
#include "base/thread_pool.h"

namespace graft {

// The base of the backends that compute in host memory. It implements the ops that need no tuning.
class HostBackend : public Backend {
 public:
  [[nodiscard]] BackendTraits traits() const final { return {}; }
  [[nodiscard]] std::optional<DeviceMemory> memory() const final { return std::nullopt; }

  [[nodiscard]] std::unique_ptr<EmbeddingTable> make_embedding_table(
      const CanonicalWeight& weight) const final;
  [[nodiscard]] std::unique_ptr<Vector> make_vector(std::vector<float> values) const final;
  [[nodiscard]] std::unique_ptr<ExpertBank> make_expert_bank(
      std::vector<Expert> experts) const final;
  [[nodiscard]] std::unique_ptr<StateStore> make_state_store(int num_floats,
                                                             int num_slots) const final;

  Arena& arena() final { return arena_; }
  std::unique_ptr<OwnedTensor> allocate_owned(int rows, int cols) final;
  std::size_t reserve_arena(const std::function<void()>& /*step*/) final { return 0; }
  void submit() final {}
  void* native_stream() final { return nullptr; }

  void embed(const EmbeddingTable& table, std::span<const TokenId> tokens, Tensor out) final;
  void gather_rows(Tensor x, std::span<const int> rows, Tensor out) final;
  void scatter_rows(Tensor x, std::span<const int> rows, Tensor out) final;
  void mix_rows(Tensor x, std::span<const int> rows, std::span<const float> weights,
                Tensor out) final;
  void transpose_rows(Tensor x, int num_groups, Tensor out) final;
  void copy_columns(Tensor x, int first, Tensor out) final;
  void place_columns(Tensor x, int first, Tensor out) final;
  void scatter_columns(Tensor x, std::span<const int> cols, Tensor out) final;
  void scale(Tensor x, float factor) final;
  void scale_rows(Tensor x, Tensor factors) final;
  void scale_columns(Tensor x, const Vector& factors) final;
  void shift_columns(Tensor x, const Vector& addends) final;
  void add_to(Tensor x, Tensor addend) final;
  void clamp(Tensor x, float low, float high) final;
  Pending<std::vector<float>> read_later(Tensor x) final;
  void write(std::span<const float> values, Tensor out) final {
    std::ranges::copy(values, out.data);
  }
  void center(Tensor x, Tensor out) final;
  void rope_angles(std::span<const Position> positions, const Vector& frequencies,
                   std::span<const int> axes, float factor, Tensor out) final;
  void rotate(Tensor x, const Rotation& rotation, Tensor angles) final;
  void experts(const ExpertsOp& op) final;
  void convolve(const ConvOp& op, StateStore& store) final;
  void delta_rule(const DeltaOp& op, StateStore& store) final;
  void selective_scan(const ScanOp& op, StateStore& store) final;
  Pending<std::vector<Sampled>> sample(Tensor logits, std::span<const SampleOp> ops) final;

 protected:
  HostBackend(ThreadPool& pool, LogitsMath math, const RecurrentKernels& recurrent);

  ThreadPool& pool() { return pool_; }

  // Calls work(row) for each row, on several threads if there is enough to share.
  template <class Work>
  void for_each_row(Tensor x, const Work& work) {
    constexpr int kValuesPerTask = 8192;
    const int rows_per_task = std::max(1, kValuesPerTask / x.cols);
    pool_.run_in_shares(ceil_div(x.rows, rows_per_task), [&](int task, int /*thread*/) {
      const int end = std::min(x.rows, (task + 1) * rows_per_task);
      for (int row = task * rows_per_task; row < end; ++row) work(row);
    });
  }

 private:
  // x[t, i] = change(x[t, i], t, i)
  template <class Change>
  void update(Tensor x, const Change& change) {
    for_each_row(x, [&](int row) {
      float* values = x.row(row);
      for (int i = 0; i < x.cols; ++i) values[i] = change(values[i], row, i);
    });
  }

  [[nodiscard]] std::vector<TokenId> fill_in_slots(std::span<const TokenId> tokens) const;

  ThreadPool& pool_;
  std::vector<TokenId> token_slots_ = std::vector<TokenId>(kNumTokenSlots);
  Arena arena_;
  std::vector<Sampler> samplers_;  // one for each thread
  RecurrentKernels recurrent_;
};

// Keeps several partial sums, which is more accurate than one, and lets compilers vectorize.
float dot(const float* a, const float* b, int count);

// Whether `part` starts inside `whole`.
inline bool holds(Tensor whole, Tensor part) {
  return std::less_equal<>()(whole.data, part.data) &&
         std::less<>()(part.data, whole.row(whole.rows));
}

// The values of a vector that a HostBackend made.
std::span<const float> values_of(const Vector& vector);
// The same from entry `first` on, or null for no vector.
inline const float* values_from(const Vector* vector, int first) {
  return vector == nullptr ? nullptr : values_of(*vector).data() + first;
}
// The transpose of a vector that holds a matrix of `rows` rows. The vector keeps it from the first
// call on, so only the thread that runs the ops may call this, and always with the same `rows`.
std::span<const float> transposed_values_of(const Vector& vector, int rows);

}  // namespace graft
