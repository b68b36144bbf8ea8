#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "backend/operands.h"
#include "base/arena.h"
#include "quant/canonical.h"

namespace graft {

// What the engine has to know about a backend to keep it busy.
struct BackendTraits {
  // Whether ops only queue work, in memory that the host cannot touch.
  bool is_asynchronous = false;
  int step_tokens = 256;  // the number of tokens beyond which a larger step is no more efficient
  // Roughly how many rows a matmul computes in the time it takes to read the weight.
  int rows_per_weight_read = 4;
};

struct DeviceMemory {
  std::size_t total_bytes = 0;
  std::size_t free_bytes = 0;
};

// The interface for every op that reads or writes a tensor. Ops take effect in call order, but may
// return before they have run. An op has read its std::span arguments by the time it returns, and a
// resource may be destroyed as soon as the last op that uses it has returned.
//
// Invariance: the bits of a row's result depend only on that row's inputs and on the shapes of the
//             weights, never on the other rows, on how a sequence is split into steps, or on the
//             number of threads.
// Threads:    const functions may be called from any thread at any time, the rest from one thread.
// Errors:     any call that allocates may throw std::bad_alloc, after which the backend still
//             works. After any other exception the backend is unusable.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  // "reference", or the kernels in use, such as "avx2" or "cuda_sm90_wgmma".
  [[nodiscard]] virtual std::string_view name() const = 0;
  [[nodiscard]] virtual BackendTraits traits() const = 0;
  // Unset if the backend uses the process's own memory, where a page costs nothing until written.
  [[nodiscard]] virtual std::optional<DeviceMemory> memory() const = 0;

  [[nodiscard]] virtual std::unique_ptr<Weight> make_weight(const CanonicalWeight& weight,
                                                            WeightUse use) const = 0;
  // Latent attention's up-projection, or a LoRA factor of it. Only latent_attention() takes it.
  [[nodiscard]] virtual std::unique_ptr<Weight> make_split_weight(const CanonicalWeight& weight,
                                                                  const LatentShape& shape,
                                                                  WeightUse use) const;
  [[nodiscard]] virtual std::unique_ptr<EmbeddingTable> make_embedding_table(
      const CanonicalWeight& weight) const = 0;
  // The table of an embedding from whose weight `head` was made. It may read the head's memory.
  [[nodiscard]] virtual std::unique_ptr<EmbeddingTable> make_tied_table(
      const CanonicalWeight& weight, const Weight& /*head*/) const {
    return make_embedding_table(weight);
  }
  [[nodiscard]] virtual std::unique_ptr<Vector> make_vector(std::vector<float> values) const = 0;
  [[nodiscard]] virtual std::unique_ptr<ExpertBank> make_expert_bank(
      std::vector<Expert> experts) const = 0;
  [[nodiscard]] virtual std::unique_ptr<KvStore> make_kv_store(const KvLayout& layout,
                                                               int num_blocks) const = 0;
  [[nodiscard]] virtual std::size_t kv_block_bytes(const KvLayout& layout) const = 0;
  // A slot takes `num_floats` times 4 bytes.
  [[nodiscard]] virtual std::unique_ptr<StateStore> make_state_store(int num_floats,
                                                                     int num_slots) const = 0;

  // The memory for temporary tensors. An Arena::Scope frees those allocated during its lifetime.
  virtual Arena& arena() = 0;
  Tensor allocate(int rows, int cols) {
    return {arena().allocate<float>(product(rows, cols)), rows, cols};
  }

  // Uninitialized.
  virtual std::unique_ptr<OwnedTensor> allocate_owned(int rows, int cols) = 0;

  // Reserves the arena memory that `step` would need, and returns its size in bytes. A backend with
  // device memory() measures by calling `step` without running its ops. Other backends do nothing
  // and return 0. No Arena::Scope may be open.
  virtual std::size_t reserve_arena(const std::function<void()>& step) = 0;

  // Waits for the queued ops, and returns to the device's driver the memory that destroyed
  // resources have left in the backend's pool.
  virtual void trim_memory() {}

  // Starts the ops that are queued, and does not wait for them.
  virtual void submit() = 0;
  // The CUstream on which submitted ops run, for a library to queue work behind them, or null.
  virtual void* native_stream() = 0;

  // A token may be a token_in_slot().
  virtual void embed(const EmbeddingTable& table, std::span<const TokenId> tokens, Tensor out) = 0;

  // out[i] = x[rows[i]]
  virtual void gather_rows(Tensor x, std::span<const int> rows, Tensor out) = 0;

  // out[rows[i]] = x[i]. The other rows of `out` stay as they are.
  virtual void scatter_rows(Tensor x, std::span<const int> rows, Tensor out) = 0;

  // out[i] = sum over j, in order, of weights[i, j] * x[rows[i, j]]. Both lists are [out.rows, n].
  virtual void mix_rows(Tensor x, std::span<const int> rows, std::span<const float> weights,
                        Tensor out) = 0;

  // Reorders rows from [num_groups, n] to [n, num_groups]: out[j * num_groups + g, i] = x[g * n +
  // j, i]. `out` may be wider than x, and its other columns stay as they are.
  virtual void transpose_rows(Tensor x, int num_groups, Tensor out) = 0;

  // out[t, i] = x[t, first + i]
  virtual void copy_columns(Tensor x, int first, Tensor out) = 0;

  // out[t, first + i] = x[t, i]. The other columns of `out` stay as they are.
  virtual void place_columns(Tensor x, int first, Tensor out) = 0;

  // out[t, cols[i]] = x[t, i]. The other columns of `out` stay as they are.
  virtual void scatter_columns(Tensor x, std::span<const int> cols, Tensor out) = 0;

  // x *= factor
  virtual void scale(Tensor x, float factor) = 0;

  // x[t, i] *= factors[t, 0]
  virtual void scale_rows(Tensor x, Tensor factors) = 0;

  // x[t, i] *= factors[i]. A vector of one value applies to every column.
  virtual void scale_columns(Tensor x, const Vector& factors) = 0;

  // x[t, i] += addends[i]
  virtual void shift_columns(Tensor x, const Vector& addends) = 0;

  // x += addend
  virtual void add_to(Tensor x, Tensor addend) = 0;

  // A NaN stays a NaN.
  virtual void clamp(Tensor x, float low, float high) = 0;

  // x = activation(x) * multiplier, or just activation(x) if `multiplier` has no rows.
  virtual void activate(Tensor x, Activation activation, Tensor multiplier) = 0;

  // read_later() and read() copy a tensor to host memory; write() copies host values to a tensor.
  virtual Pending<std::vector<float>> read_later(Tensor x) = 0;
  std::vector<float> read(Tensor x) { return read_later(x)(); }
  virtual void write(std::span<const float> values, Tensor out) = 0;

  // Applies several linear layers, each to all of x or to some of its rows.
  virtual void linear(Tensor x, std::span<const LinearOp> ops) = 0;

  // Runs `ops`, whose outputs together fill `gate` and `up`, and then computes gate =
  // activation(gate) * up. The contents of `up` are unspecified afterwards. If `up` has no rows,
  // gate = activation(gate).
  virtual void gated_linear(Tensor x, std::span<const LinearOp> ops, Tensor gate, Tensor up,
                            Activation activation) {
    linear(x, ops);
    activate(gate, activation, up);
  }

  // out = weight * x / sqrt(mean(x^2) + eps), for each row. `out` may be `x`.
  virtual void rms_norm(Tensor x, const Vector& weight, float eps, Tensor out) = 0;

  // rms_norm with a weight for each segment. The segments are in order and cover every row once.
  virtual void rms_norm_by_segment(Tensor x, std::span<const VectorSegment> weights, float eps,
                                   Tensor out) {
    for (const auto& [begin, end, weight] : weights) {
      rms_norm(x.slice(begin, end), *weight, eps, out.slice(begin, end));
    }
  }

  // out = x - mean(x), for each row. `out` may be `x`.
  virtual void center(Tensor x, Tensor out) = 0;

  virtual void layer_norm(const LayerNormOp& op) {
    if (op.residual.rows > 0) add_to(op.x, op.residual);
    center(op.x, op.out);
    std::vector<VectorSegment> weights;
    weights.reserve(op.segments.size());
    for (const NormSegment& run : op.segments) weights.push_back({run.begin, run.end, run.weight});
    rms_norm_by_segment(op.out, weights, op.eps, op.out);
    for (const NormSegment& run : op.segments) {
      if (run.bias != nullptr) shift_columns(op.out.slice(run.begin, run.end), *run.bias);
    }
  }

  // Row t of `out` gets factor * cos(positions[t][axes[i]] * frequencies[i]) for each i, followed
  // by the matching sines. If `axes` is empty, every frequency uses axis 0.
  virtual void rope_angles(std::span<const Position> positions, const Vector& frequencies,
                           std::span<const int> axes, float factor, Tensor out) = 0;

  // Applies RoPE: rotates pairs of channels in each head of x by `angles`, from rope_angles().
  virtual void rotate(Tensor x, const Rotation& rotation, Tensor angles) = 0;

  virtual void experts(const ExpertsOp& op) = 0;

  // Stores the keys and values of all of the step's sequences, and only then attends, so that one
  // sequence may read blocks that another fills in the same step.
  virtual void attention(const AttentionOp& op, KvStore& store) = 0;
  virtual void whole_attention(const WholeAttentionOp& op) = 0;
  // `store` is a latent cache with one KV head. The default is composed of the other ops.
  virtual void latent_attention(const LatentAttentionOp& op, KvStore& store);

  // The recurrences run token by token, so the result is bit-identical however a sequence is split
  // into steps.
  virtual void convolve(const ConvOp& op, StateStore& store) = 0;
  virtual void delta_rule(const DeltaOp& op, StateStore& store) = 0;
  virtual void selective_scan(const ScanOp& op, StateStore& store) = 0;

  // One result for each row of logits.
  virtual Pending<std::vector<Sampled>> sample(Tensor logits, std::span<const SampleOp> ops) = 0;
};

}  // namespace graft
