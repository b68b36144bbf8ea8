#pragma once

#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "backend/operands.h"
#include "base/arena.h"
#include "quant/canonical.h"

namespace graft {

// Everything that reads or writes a tensor.
//
// Invariance: the bits of a row's result depend only on that row's inputs and on the shapes of the
//             weights, never on the other rows, on how a sequence is cut into steps, or on the
//             number of threads.
// Threads:    the make_ functions may be called from any thread at any time. The ops, from one.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  // "reference", or an instruction set.
  [[nodiscard]] virtual std::string_view name() const = 0;

  [[nodiscard]] virtual std::unique_ptr<Weight> make_weight(const CanonicalWeight& weight,
                                                            WeightUse use) const = 0;
  [[nodiscard]] virtual std::unique_ptr<EmbeddingTable> make_embedding_table(
      const CanonicalWeight& weight) const = 0;
  [[nodiscard]] virtual std::unique_ptr<Vector> make_vector(std::vector<float> values) const = 0;
  // A block costs memory only once it has been written.
  [[nodiscard]] virtual std::unique_ptr<KvStore> make_kv_store(const KvLayout& layout,
                                                               int num_blocks) const = 0;
  [[nodiscard]] virtual std::size_t kv_block_bytes(const KvLayout& layout) const = 0;

  // Where tensors come from. A Scope on it frees them.
  virtual Arena& arena() = 0;
  Tensor allocate(int rows, int cols) {
    return {arena().allocate<float>(product(rows, cols)), rows, cols};
  }

  virtual void embed(const EmbeddingTable& table, std::span<const TokenId> tokens, Tensor out) = 0;

  // out[i] = x[rows[i]]
  virtual void gather_rows(Tensor x, std::span<const int> rows, Tensor out) = 0;

  // out[t, cols[i]] = x[t, i]. The other columns of `out` stay as they are.
  virtual void scatter_columns(Tensor x, std::span<const int> cols, Tensor out) = 0;

  // x[t, i] *= factors[i]
  virtual void scale_columns(Tensor x, const Vector& factors) = 0;

  // A copy of the values that anyone may read.
  virtual std::vector<float> read(Tensor x) = 0;

  // Applies several linear layers to the same input.
  virtual void linear(Tensor x, std::span<const LinearOp> ops) = 0;

  // out = weight * x / sqrt(mean(x^2) + eps), for each row. `out` may be `x`.
  virtual void rms_norm(Tensor x, const Vector& weight, float eps, Tensor out) = 0;

  // Row i of `out` gets factor * cos(positions[i] * f) for each frequency f, then the sines.
  virtual void rope_angles(std::span<const int> positions, const Vector& frequencies, float factor,
                           Tensor out) = 0;

  // In each head of x, turns channels i and i + angles.cols / 2 by angle i.
  virtual void rotate(Tensor x, int head_dim, Tensor angles) = 0;

  // gate = silu(gate) * up
  virtual void silu_multiply(Tensor gate, Tensor up) = 0;

  // x += addend
  virtual void add_to(Tensor x, Tensor addend) = 0;

  // Stores the keys and values of all of the step's sequences, and only then attends, so that one
  // sequence may read blocks that another fills in the same step.
  virtual void attention(const AttentionOp& op, KvStore& store) = 0;

  // One result for each row of logits.
  virtual std::vector<Sampled> sample(Tensor logits, std::span<const SampleOp> ops) = 0;
};

}  // namespace graft
