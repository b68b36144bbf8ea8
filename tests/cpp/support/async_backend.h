#pragma once

#include <fmt/format.h>

#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "backend/forwarding_backend.h"

namespace graft::test {

// What an AsyncBackend has seen, and how it is to behave. Submissions are numbered from 1. The
// hooks run on the engine's thread, and may throw.
struct FakeDevice {
  std::vector<std::vector<std::string>> submissions;  // the ops of each
  std::vector<std::string> events;                    // "submit 1", "wait 1" and so on
  int num_tokens_from_slots = 0;

  std::function<void(int submission)> before_op = [](int /*submission*/) {};
  std::function<void(int submission)> on_submit = [](int /*submission*/) {};
  std::function<void(int submission)> on_wait = [](int /*submission*/) {};
  std::optional<int> spoiled_submission;  // its attention layers store NaNs as values
};

// Presents a CPU backend as an asynchronous one. Ops run immediately, which preserves stream order,
// but the host gets a result only by waiting for its submission, and each wait is recorded. Throws
// if a step reads a token slot that the previous step did not write.
class AsyncBackend final : public ForwardingBackend {
 public:
  AsyncBackend(std::unique_ptr<Backend> inner, FakeDevice& device)
      : ForwardingBackend(std::move(inner)), device_(device) {}

  [[nodiscard]] BackendTraits traits() const override { return {.is_asynchronous = true}; }

  void submit() override {
    if (queued_.empty()) return;
    const int submission = open_submission();
    device_.submissions.push_back(std::exchange(queued_, {}));
    device_.events.push_back(fmt::format("submit {}", submission));
    device_.on_submit(submission);
  }

  void embed(const EmbeddingTable& table, std::span<const TokenId> tokens, Tensor out) override {
    for (const TokenId token : tokens) read_slot(token);
    queue("embed").embed(table, tokens, out);
  }
  void attention(const AttentionOp& op, KvStore& store) override {
    if (device_.spoiled_submission == open_submission() && op.k.rows > 0) {
      inner().scale(op.v.rows > 0 ? op.v : op.k, std::numeric_limits<float>::quiet_NaN());
    }
    queue("attention").attention(op, store);
  }
  Pending<std::vector<float>> read_later(Tensor x) override {
    return hide(queue("read").read_later(x));
  }
  Pending<std::vector<Sampled>> sample(Tensor logits, std::span<const SampleOp> ops) override {
    for (const SampleOp& op : ops) {
      if (op.token_slot) slot_writers_[*op.token_slot] = open_submission();
    }
    for (const SampleOp& op : ops) {
      if (!op.output.empty()) read_slot(op.output.back());
    }
    return hide(queue("sample").sample(logits, ops));
  }

  // The other ops that decoders use are only recorded.
  void gather_rows(Tensor x, std::span<const int> rows, Tensor out) override {
    queue("gather_rows").gather_rows(x, rows, out);
  }
  void scatter_rows(Tensor x, std::span<const int> rows, Tensor out) override {
    queue("scatter_rows").scatter_rows(x, rows, out);
  }
  void transpose_rows(Tensor x, int num_groups, Tensor out) override {
    queue("transpose_rows").transpose_rows(x, num_groups, out);
  }
  void copy_columns(Tensor x, int first, Tensor out) override {
    queue("copy_columns").copy_columns(x, first, out);
  }
  void scatter_columns(Tensor x, std::span<const int> cols, Tensor out) override {
    queue("scatter_columns").scatter_columns(x, cols, out);
  }
  void scale(Tensor x, float factor) override { queue("scale").scale(x, factor); }
  void scale_rows(Tensor x, Tensor factors) override { queue("scale_rows").scale_rows(x, factors); }
  void scale_columns(Tensor x, const Vector& factors) override {
    queue("scale_columns").scale_columns(x, factors);
  }
  void shift_columns(Tensor x, const Vector& addends) override {
    queue("shift_columns").shift_columns(x, addends);
  }
  void add_to(Tensor x, Tensor addend) override { queue("add_to").add_to(x, addend); }
  void activate(Tensor x, Activation activation, Tensor multiplier) override {
    queue("activate").activate(x, activation, multiplier);
  }
  void write(std::span<const float> values, Tensor out) override {
    queue("write").write(values, out);
  }
  void linear(Tensor x, std::span<const LinearOp> ops) override {
    queue(fmt::format("linear of {}", ops.size())).linear(x, ops);
  }
  void gated_linear(Tensor x, std::span<const LinearOp> ops, Tensor gate, Tensor up,
                    Activation activation) override {
    queue(fmt::format("gated_linear of {}", ops.size())).gated_linear(x, ops, gate, up, activation);
  }
  void rms_norm(Tensor x, const Vector& weight, float eps, Tensor out) override {
    queue("rms_norm").rms_norm(x, weight, eps, out);
  }
  void rms_norm_by_segment(Tensor x, std::span<const VectorSegment> weights, float eps,
                           Tensor out) override {
    queue("rms_norm_by_segment").rms_norm_by_segment(x, weights, eps, out);
  }
  void layer_norm(const LayerNormOp& op) override { queue("layer_norm").layer_norm(op); }
  void rotate(Tensor x, const Rotation& rotation, Tensor angles) override {
    queue("rotate").rotate(x, rotation, angles);
  }
  void experts(const ExpertsOp& op) override { queue("experts").experts(op); }
  void whole_attention(const WholeAttentionOp& op) override {
    queue("whole_attention").whole_attention(op);
  }
  void convolve(const ConvOp& op, StateStore& store) override {
    queue("convolve").convolve(op, store);
  }
  void delta_rule(const DeltaOp& op, StateStore& store) override {
    queue("delta_rule").delta_rule(op, store);
  }
  void selective_scan(const ScanOp& op, StateStore& store) override {
    queue("selective_scan").selective_scan(op, store);
  }

 private:
  [[nodiscard]] int open_submission() const {
    return static_cast<int>(device_.submissions.size()) + 1;
  }

  Backend& queue(std::string op) {
    device_.before_op(open_submission());
    queued_.push_back(std::move(op));
    return inner();
  }

  void read_slot(TokenId token) {
    if (token >= 0) return;
    ++device_.num_tokens_from_slots;
    const int writer = slot_writers_[~token];
    if (writer == 0 || writer == open_submission()) {
      throw std::logic_error(fmt::format("slot {} holds the token of another step", ~token));
    }
  }

  template <class T>
  Pending<T> hide(Pending<T> result) {
    return [this, submission = open_submission(), result = std::move(result)] {
      if (submission == open_submission()) submit();
      if (submission > num_finished_) {
        device_.events.push_back(fmt::format("wait {}", submission));
        device_.on_wait(submission);
        num_finished_ = submission;
      }
      return result();
    };
  }

  FakeDevice& device_;
  std::vector<std::string> queued_;
  int num_finished_ = 0;
  std::map<int, int> slot_writers_;  // the submission that last wrote each slot
};

}  // namespace graft::test
