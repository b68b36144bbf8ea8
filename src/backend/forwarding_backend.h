#pragma once

#include <memory>
#include <utility>

#include "backend/backend.h"

namespace graft {

// Hands every call to another backend. A wrapper derives from it and overrides what it changes.
// Latent attention keeps Backend's defaults, so that the ops it is composed of reach the wrapper.
// So does a tied table, since a wrapper's Weight may not be the inner backend's.
class ForwardingBackend : public Backend {
 public:
  explicit ForwardingBackend(std::unique_ptr<Backend> inner) : inner_(std::move(inner)) {}

  [[nodiscard]] std::string_view name() const override { return inner_->name(); }
  [[nodiscard]] BackendTraits traits() const override { return inner_->traits(); }
  [[nodiscard]] std::optional<DeviceMemory> memory() const override { return inner_->memory(); }
  [[nodiscard]] std::unique_ptr<Weight> make_weight(const CanonicalWeight& weight,
                                                    WeightUse use) const override {
    return inner_->make_weight(weight, use);
  }
  [[nodiscard]] std::unique_ptr<EmbeddingTable> make_embedding_table(
      const CanonicalWeight& weight) const override {
    return inner_->make_embedding_table(weight);
  }
  [[nodiscard]] std::unique_ptr<Vector> make_vector(std::vector<float> values) const override {
    return inner_->make_vector(std::move(values));
  }
  [[nodiscard]] std::unique_ptr<ExpertBank> make_expert_bank(
      std::vector<Expert> experts) const override {
    return inner_->make_expert_bank(std::move(experts));
  }
  [[nodiscard]] std::unique_ptr<KvStore> make_kv_store(const KvLayout& layout,
                                                       int num_blocks) const override {
    return inner_->make_kv_store(layout, num_blocks);
  }
  [[nodiscard]] std::size_t kv_block_bytes(const KvLayout& layout) const override {
    return inner_->kv_block_bytes(layout);
  }
  [[nodiscard]] std::unique_ptr<StateStore> make_state_store(int num_floats,
                                                             int num_slots) const override {
    return inner_->make_state_store(num_floats, num_slots);
  }
  Arena& arena() override { return inner_->arena(); }
  std::unique_ptr<OwnedTensor> allocate_owned(int rows, int cols) override {
    return inner_->allocate_owned(rows, cols);
  }
  std::size_t reserve_arena(const std::function<void()>& step) override {
    return inner_->reserve_arena(step);
  }
  void submit() override { inner_->submit(); }
  void trim_memory() override { inner_->trim_memory(); }
  void* native_stream() override { return inner_->native_stream(); }
  void embed(const EmbeddingTable& table, std::span<const TokenId> tokens, Tensor out) override {
    inner_->embed(table, tokens, out);
  }
  void gather_rows(Tensor x, std::span<const int> rows, Tensor out) override {
    inner_->gather_rows(x, rows, out);
  }
  void scatter_rows(Tensor x, std::span<const int> rows, Tensor out) override {
    inner_->scatter_rows(x, rows, out);
  }
  void mix_rows(Tensor x, std::span<const int> rows, std::span<const float> weights,
                Tensor out) override {
    inner_->mix_rows(x, rows, weights, out);
  }
  void copy_columns(Tensor x, int first, Tensor out) override {
    inner_->copy_columns(x, first, out);
  }
  void transpose_rows(Tensor x, int num_groups, Tensor out) override {
    inner_->transpose_rows(x, num_groups, out);
  }
  void place_columns(Tensor x, int first, Tensor out) override {
    inner_->place_columns(x, first, out);
  }
  void scatter_columns(Tensor x, std::span<const int> cols, Tensor out) override {
    inner_->scatter_columns(x, cols, out);
  }
  void scale(Tensor x, float factor) override { inner_->scale(x, factor); }
  void scale_rows(Tensor x, Tensor factors) override { inner_->scale_rows(x, factors); }
  void scale_columns(Tensor x, const Vector& factors) override {
    inner_->scale_columns(x, factors);
  }
  void shift_columns(Tensor x, const Vector& addends) override {
    inner_->shift_columns(x, addends);
  }
  void add_to(Tensor x, Tensor addend) override { inner_->add_to(x, addend); }
  void clamp(Tensor x, float low, float high) override { inner_->clamp(x, low, high); }
  void activate(Tensor x, Activation activation, Tensor multiplier) override {
    inner_->activate(x, activation, multiplier);
  }
  Pending<std::vector<float>> read_later(Tensor x) override { return inner_->read_later(x); }
  void write(std::span<const float> values, Tensor out) override { inner_->write(values, out); }
  void linear(Tensor x, std::span<const LinearOp> ops) override { inner_->linear(x, ops); }
  void gated_linear(Tensor x, std::span<const LinearOp> ops, Tensor gate, Tensor up,
                    Activation activation) override {
    inner_->gated_linear(x, ops, gate, up, activation);
  }
  void rms_norm(Tensor x, const Vector& weight, float eps, Tensor out) override {
    inner_->rms_norm(x, weight, eps, out);
  }
  void rms_norm_by_segment(Tensor x, std::span<const VectorSegment> weights, float eps,
                           Tensor out) override {
    inner_->rms_norm_by_segment(x, weights, eps, out);
  }
  void center(Tensor x, Tensor out) override { inner_->center(x, out); }
  void layer_norm(const LayerNormOp& op) override { inner_->layer_norm(op); }
  void rope_angles(std::span<const Position> positions, const Vector& frequencies,
                   std::span<const int> axes, float factor, Tensor out) override {
    inner_->rope_angles(positions, frequencies, axes, factor, out);
  }
  void rotate(Tensor x, const Rotation& rotation, Tensor angles) override {
    inner_->rotate(x, rotation, angles);
  }
  void experts(const ExpertsOp& op) override { inner_->experts(op); }
  void attention(const AttentionOp& op, KvStore& store) override { inner_->attention(op, store); }
  void whole_attention(const WholeAttentionOp& op) override { inner_->whole_attention(op); }
  void convolve(const ConvOp& op, StateStore& store) override { inner_->convolve(op, store); }
  void delta_rule(const DeltaOp& op, StateStore& store) override { inner_->delta_rule(op, store); }
  void selective_scan(const ScanOp& op, StateStore& store) override {
    inner_->selective_scan(op, store);
  }
  Pending<std::vector<Sampled>> sample(Tensor logits, std::span<const SampleOp> ops) override {
    return inner_->sample(logits, ops);
  }

 protected:
  [[nodiscard]] Backend& inner() const { return *inner_; }

 private:
  std::unique_ptr<Backend> inner_;
};

}  // namespace graft
