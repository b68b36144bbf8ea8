#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <typeindex>
#include <unordered_map>
#include <utility>

#include "backend/backend.h"
#include "backend/cuda/stream.h"

namespace graft::cuda {

// The family of kernels that a backend uses. Results are bit-identical within one path, but not
// across paths.
enum class Path : std::uint8_t {
  kPlain,  // float32 throughout, with no tensor cores
  kMma,    // FP16 operands on tensor cores, and an FP16 cache
  kWgmma,  // the same, with Hopper's matmul, and with kernels that overlap
};

const char* name_of(Path path);

struct DeviceVector final : Vector {
  explicit DeviceVector(DeviceBuffer memory) : buffer(std::move(memory)) {}
  [[nodiscard]] std::size_t size_bytes() const override { return buffer.size_bytes(); }

  DeviceBuffer buffer;
};

// The device's address of a vector that a CudaBackend made, or null for null.
inline const float* values_of(const Vector* vector) {
  return vector == nullptr ? nullptr : static_cast<const DeviceVector*>(vector)->buffer.as<float>();
}

// The GPU backend. Every op appends to the stream's list of launches. No op waits for the GPU or
// computes on the host.
class CudaBackend final : public Backend {
 public:
  // No other backend may use the same Device.
  CudaBackend(std::shared_ptr<Device> device, Path path);

  [[nodiscard]] Path path() const { return path_; }
  [[nodiscard]] Device& device() const { return *device_; }
  Stream& stream() { return stream_; }

  // State that a group of ops keeps between calls, such as a TableMemo. There is one instance per
  // type, created on first use.
  template <class State>
  State& state() {
    std::shared_ptr<void>& state = states_[typeid(State)];
    if (!state) state = std::make_shared<State>();
    return *static_cast<State*>(state.get());
  }

  [[nodiscard]] std::string_view name() const override { return name_; }
  [[nodiscard]] BackendTraits traits() const override;
  [[nodiscard]] std::optional<DeviceMemory> memory() const override { return device_->memory(); }
  [[nodiscard]] std::unique_ptr<Vector> make_vector(std::vector<float> values) const override;
  Arena& arena() override { return stream_.arena(); }
  std::unique_ptr<OwnedTensor> allocate_owned(int rows, int cols) override;
  std::size_t reserve_arena(const std::function<void()>& step) override {
    return stream_.reserve_arena(step);
  }
  void submit() override { stream_.submit(); }
  void trim_memory() override {
    submit();
    device_->trim_pool();
  }
  void* native_stream() override { return device_->compute_stream(); }
  Pending<std::vector<float>> read_later(Tensor x) override;
  void write(std::span<const float> values, Tensor out) override;

  // In linear.cpp.
  [[nodiscard]] std::unique_ptr<Weight> make_weight(const CanonicalWeight& weight,
                                                    WeightUse use) const override;
  void linear(Tensor x, std::span<const LinearOp> ops) override;
  void gated_linear(Tensor x, std::span<const LinearOp> ops, Tensor gate, Tensor up,
                    Activation activation) override;

  // In experts.cpp.
  [[nodiscard]] std::unique_ptr<ExpertBank> make_expert_bank(
      std::vector<Expert> experts) const override;
  void experts(const ExpertsOp& op) override;

  // In attention.cpp.
  [[nodiscard]] std::unique_ptr<KvStore> make_kv_store(const KvLayout& layout,
                                                       int num_blocks) const override;
  [[nodiscard]] std::size_t kv_block_bytes(const KvLayout& layout) const override;
  void rope_angles(std::span<const Position> positions, const Vector& frequencies,
                   std::span<const int> axes, float factor, Tensor out) override;
  void rotate(Tensor x, const Rotation& rotation, Tensor angles) override;
  void attention(const AttentionOp& op, KvStore& store) override;
  void whole_attention(const WholeAttentionOp& op) override;

  // In rows.cpp.
  void gather_rows(Tensor x, std::span<const int> rows, Tensor out) override;
  void scatter_rows(Tensor x, std::span<const int> rows, Tensor out) override;
  void mix_rows(Tensor x, std::span<const int> rows, std::span<const float> weights,
                Tensor out) override;
  void transpose_rows(Tensor x, int num_groups, Tensor out) override;
  void copy_columns(Tensor x, int first, Tensor out) override;
  void place_columns(Tensor x, int first, Tensor out) override;
  void scatter_columns(Tensor x, std::span<const int> cols, Tensor out) override;
  void scale(Tensor x, float factor) override;
  void scale_rows(Tensor x, Tensor factors) override;
  void scale_columns(Tensor x, const Vector& factors) override;
  void shift_columns(Tensor x, const Vector& addends) override;
  void add_to(Tensor x, Tensor addend) override;
  void clamp(Tensor x, float low, float high) override;
  void activate(Tensor x, Activation activation, Tensor multiplier) override;
  void rms_norm(Tensor x, const Vector& weight, float eps, Tensor out) override;
  void rms_norm_by_segment(Tensor x, std::span<const VectorSegment> weights, float eps,
                           Tensor out) override;
  void center(Tensor x, Tensor out) override;

  // In embedding.cpp.
  [[nodiscard]] std::unique_ptr<EmbeddingTable> make_embedding_table(
      const CanonicalWeight& weight) const override;
  [[nodiscard]] std::unique_ptr<EmbeddingTable> make_tied_table(const CanonicalWeight& weight,
                                                                const Weight& head) const override;
  void embed(const EmbeddingTable& table, std::span<const TokenId> tokens, Tensor out) override;

  // In recurrent.cpp.
  [[nodiscard]] std::unique_ptr<StateStore> make_state_store(int num_floats,
                                                             int num_slots) const override;
  void convolve(const ConvOp& op, StateStore& store) override;
  void delta_rule(const DeltaOp& op, StateStore& store) override;
  void selective_scan(const ScanOp& op, StateStore& store) override;

  // In sampler.cpp.
  Pending<std::vector<Sampled>> sample(Tensor logits, std::span<const SampleOp> ops) override;

 private:
  std::shared_ptr<Device> device_;
  Path path_;
  std::string name_;
  Stream stream_;
  std::unordered_map<std::type_index, std::shared_ptr<void>> states_;
};

}  // namespace graft::cuda
