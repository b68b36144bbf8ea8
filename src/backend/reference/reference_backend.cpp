#include "backend/reference/reference_backend.h"

#include <cmath>
#include <numbers>
#include <numeric>
#include <utility>

#include "backend/host/host_backend.h"
#include "backend/host/kv_rounding.h"

namespace graft {
namespace {

float max_or_nan(const float* x, int count) {
  const float* nan = std::find_if(x, x + count, [](float value) { return std::isnan(value); });
  return nan != x + count ? *nan : *std::max_element(x, x + count);
}

double exp_sum(const float* x, int count, float shift, float factor, float* out) {
  std::transform(x, x + count, out,
                 [=](float value) { return std::exp((value - shift) * factor); });
  return std::accumulate(out, out + count, 0.0);
}

float apply(Activation activation, float x) {
  switch (activation) {
    case Activation::kSilu:
      return x / (1 + std::exp(-x));
    case Activation::kGelu:
      return x / 2 * std::erfc(-x / std::numbers::sqrt2_v<float>);
    case Activation::kGeluTanh:
      return x / 2 *
             (1 +
              std::tanh(std::sqrt(2 / std::numbers::pi_v<float>) * (x + 0.044715F * x * x * x)));
    case Activation::kSigmoid:
      return 1 / (1 + std::exp(-x));
    case Activation::kQuickGelu:
      return x / (1 + std::exp(-1.702F * x));
    case Activation::kRelu:
      return x < 0 ? 0 : x;
    case Activation::kReluSquared:
      return x < 0 ? 0 : x * x;
    case Activation::kIdentity:
      return x;
    default:
      return std::tanh(x);
  }
}

void run_convolution(const ConvTask& task) {
  for (int c = 0; c < task.num_channels; ++c) {
    float sum = task.bias == nullptr ? 0 : task.bias[c];
    for (int tap = 0; tap < task.width; ++tap) {
      sum += task.taps[tap * task.tap_stride + c] * task.inputs[tap][c];
    }
    task.out[c] = task.activation == nullptr ? sum : apply(*task.activation, sum);
  }
}

// The state is [head_dim, state_dim].
void run_scan(const ScanTask& task) {
  if (task.from != task.to) std::copy_n(task.from, product(task.head_dim, task.state_dim), task.to);
  const Tensor state{task.to, task.head_dim, task.state_dim};
  for (int token = 0; token < task.num_tokens; ++token) {
    const std::ptrdiff_t xbc = token * task.xbc_stride;
    const float decay = task.decays[token * task.gate_stride];
    const float step = task.steps[token * task.gate_stride];
    for (int channel = 0; channel < task.head_dim; ++channel) {
      float* row = state.row(channel);
      const float x = task.x[xbc + channel];
      for (int i = 0; i < state.cols; ++i) row[i] = row[i] * decay + task.b[xbc + i] * (step * x);
      task.out[token * task.out_stride + channel] = dot(row, task.c + xbc, state.cols) + task.d * x;
    }
  }
}

// The state is [value_dim, key_dim].
void run_delta_rule(const DeltaTask& task) {
  if (task.from != task.to) std::copy_n(task.from, product(task.key_dim, task.value_dim), task.to);
  const Tensor state{task.to, task.value_dim, task.key_dim};
  for (int token = 0; token < task.num_tokens; ++token) {
    const std::ptrdiff_t qkv = token * task.qkv_stride;
    const std::ptrdiff_t gate = token * task.gate_stride;
    for (int channel = 0; channel < task.value_dim; ++channel) {
      float* row = state.row(channel);
      for (int i = 0; i < state.cols; ++i) row[i] *= task.decays[gate];
      const float error = task.v[qkv + channel] - dot(row, task.k + qkv, state.cols);
      for (int i = 0; i < state.cols; ++i)
        row[i] += task.k[qkv + i] * (error * task.strengths[gate]);
      task.out[token * task.out_stride + channel] = dot(row, task.q + qkv, state.cols);
    }
  }
}

struct ReferenceWeight final : Weight {
  explicit ReferenceWeight(CanonicalWeight weight)
      : Weight(weight.rows, weight.cols), canonical(std::move(weight)) {}
  [[nodiscard]] std::size_t size_bytes() const override { return resident_bytes(canonical); }

  CanonicalWeight canonical;
};

// The floats that one head of one token takes.
int entry_floats(const KvLayout& layout) {
  return (layout.latent_dim > 0 ? 1 : 2) * layout.head_dim;
}

std::size_t block_bytes(const KvLayout& layout) {
  return product(kBlockSize, layout.num_kv_heads, entry_floats(layout), sizeof(float));
}

// [block, token, head, key then value], in float32.
class ReferenceKvStore final : public KvStore {
 public:
  ReferenceKvStore(KvLayout layout, int num_blocks)
      : layout_(std::move(layout)),
        memory_(num_blocks * block_bytes(layout_), Buffer::Pages::kSmall) {}

  [[nodiscard]] std::size_t size_bytes() const override { return memory_.size(); }
  [[nodiscard]] const KvLayout& layout() const { return layout_; }

  void copy_block(BlockId from, BlockId to) override {
    const std::size_t size = block_bytes(layout_);
    std::copy_n(memory_.data() + from * size, size, memory_.data() + to * size);
  }

  [[nodiscard]] float* key(const SequenceSpan& sequence, int index, int head) const {
    const std::size_t slot =
        product(sequence.block_table[index / kBlockSize], kBlockSize) + index % kBlockSize;
    return memory_.as<float>() + (slot * layout_.num_kv_heads + head) * entry_floats(layout_);
  }
  [[nodiscard]] float* value(const SequenceSpan& sequence, int index, int head) const {
    return key(sequence, index, head) + entry_floats(layout_) - layout_.head_dim;
  }

  void write(const AttentionOp& op, const SequenceSpan& sequence, int token) const {
    const int row = sequence.first_row + token;
    const int index = sequence.first_index + token;
    for (int head = 0; head < layout_.num_kv_heads; ++head) {
      const std::size_t offset = product(head, layout_.head_dim);
      store(op.k.row(row) + offset, scale_of_head(layout_.key_scales, head),
            key(sequence, index, head));
      if (layout_.latent_dim > 0) continue;
      store(op.v.row(row) + offset, scale_of_head(layout_.value_scales, head),
            value(sequence, index, head));
    }
  }

 private:
  void store(const float* values, float fp8_scale, float* out) const {
    if (layout_.type == KvType::kAuto) {
      std::copy_n(values, layout_.head_dim, out);
      return;
    }
    std::vector<std::uint8_t> codes(layout_.head_dim);
    const float scale = round_kv(layout_.type, fp8_scale, {values, codes.size()}, codes.data(), 1);
    std::ranges::transform(codes, out,
                           [&](auto code) { return decode_kv(layout_.type, code) * scale; });
  }

  KvLayout layout_;
  Buffer memory_;
};

// out = the sum of softmax(scores)[i] * value_of(i) over i < count. It overwrites the scores.
template <class ValueOf>
void mix_by_softmax(std::span<float> scores, int count, std::span<float> out,
                    const ValueOf& value_of) {
  const auto size = static_cast<int>(scores.size());
  const float best = max_or_nan(scores.data(), size);
  const auto total = static_cast<float>(exp_sum(scores.data(), size, best, 1.0F, scores.data()));
  std::ranges::fill(out, 0.0F);
  for (int i = 0; i < count; ++i) {
    const float* value = value_of(i);
    const float share = scores[i] / total;
    for (std::size_t channel = 0; channel < out.size(); ++channel)
      out[channel] += share * value[channel];
  }
}

void attend(const AttentionOp& op, const ReferenceKvStore& store, const SequenceSpan& sequence,
            int token, int head) {
  const int head_dim = store.layout().head_dim;
  const int value_dim = store.layout().value_dim();
  const int kv_head = head / (op.q.cols / head_dim / store.layout().num_kv_heads);
  const auto [begin, end] = op.visible_keys(sequence, sequence.first_index + token);
  const float* query = op.q.row(sequence.first_row + token) + product(head, head_dim);
  float* out = op.out.row(sequence.first_row + token) + product(head, value_dim);

  const int count = end - begin;
  std::vector<float> scores(count);
  for (int i = 0; i < count; ++i) {
    scores[i] = dot(query, store.key(sequence, begin + i, kv_head), head_dim) * op.scale;
    if (op.score_cap) scores[i] = *op.score_cap * std::tanh(scores[i] / *op.score_cap);
  }
  if (op.sinks.rows > 0) scores.push_back(op.sinks.row(sequence.first_row + token)[head]);
  mix_by_softmax(scores, count, {out, product(value_dim)},
                 [&, first = begin](int i) { return store.value(sequence, first + i, kv_head); });
}

void attend(const WholeAttentionOp& op, TokenRange group, int row, int head) {
  const std::size_t column = product(head, op.head_dim);
  const std::size_t kv_column = product(head / (op.q.cols / op.k.cols), op.head_dim);
  const auto [begin, end] = op.visible_keys(group, row);
  const int far = op.distance_bias.cols / 2;
  std::vector<float> scores;
  for (int key = begin; key < end; ++key) {
    scores.push_back(dot(op.q.row(row) + column, op.k.row(key) + kv_column, op.head_dim) *
                     op.scale);
    if (op.distance_bias.rows == 0) continue;
    scores.back() += op.distance_bias.row(head)[far + std::clamp(key - row, -far, far)];
  }
  mix_by_softmax(scores, end - begin, {op.out.row(row) + column, product(op.head_dim)},
                 [&, first = begin](int i) { return op.v.row(first + i) + kv_column; });
}

class ReferenceBackend final : public HostBackend {
 public:
  explicit ReferenceBackend(ThreadPool& threads)
      : HostBackend(threads, reference_logits_math(), {run_convolution, run_delta_rule, run_scan}) {
  }

  [[nodiscard]] std::string_view name() const override { return "reference"; }

  [[nodiscard]] std::unique_ptr<Weight> make_weight(const CanonicalWeight& weight,
                                                    WeightUse /*use*/) const override {
    return std::make_unique<ReferenceWeight>(weight);
  }

  [[nodiscard]] std::unique_ptr<KvStore> make_kv_store(const KvLayout& layout,
                                                       int num_blocks) const override {
    return std::make_unique<ReferenceKvStore>(layout, num_blocks);
  }

  [[nodiscard]] std::size_t kv_block_bytes(const KvLayout& layout) const override {
    return block_bytes(layout);
  }

  void linear(Tensor all, std::span<const LinearOp> ops) override {
    for (const LinearOp& op : ops) {
      const Tensor x = all.slice(op.first_row, op.first_row + op.out.rows);
      multiply(x, *op.weight, op.out);
      for (const LinearSegment& segment : op.segments) {
        const Tensor out = op.out.slice(segment.begin, segment.end);
        if (segment.lora_a != nullptr) add_delta(x.slice(segment.begin, segment.end), segment, out);
        const float* gain = values_from(segment.gain, segment.first_output);
        const float* bias = values_from(segment.bias, segment.first_output);
        for (int row = 0; row < out.rows; ++row) {
          float* sums = out.row(row);
          if (gain != nullptr) std::transform(sums, sums + out.cols, gain, sums, std::multiplies());
          if (bias != nullptr) std::transform(sums, sums + out.cols, bias, sums, std::plus());
        }
      }
    }
  }

  void rms_norm(Tensor x, const Vector& weight, float eps, Tensor out) override {
    const auto gains = values_of(weight);
    for_each_row(x, [&](int row) {
      const float mean_square = dot(x.row(row), x.row(row), x.cols) / static_cast<float>(x.cols);
      const float factor = 1.0F / std::sqrt(mean_square + eps);
      for (int i = 0; i < x.cols; ++i) out.row(row)[i] = gains[i] * (x.row(row)[i] * factor);
    });
  }

  void activate(Tensor x, Activation activation, Tensor multiplier) override {
    for_each_row(x, [&](int row) {
      for (int i = 0; i < x.cols; ++i) {
        x.row(row)[i] =
            apply(activation, x.row(row)[i]) * (multiplier.rows > 0 ? multiplier.row(row)[i] : 1);
      }
    });
  }

  void attention(const AttentionOp& op, KvStore& kv_store) override {
    const auto& store = static_cast<ReferenceKvStore&>(kv_store);
    for (const SequenceSpan& sequence : op.sequences) {
      if (op.k.rows == 0) break;
      for (int token = 0; token < sequence.num_tokens; ++token) store.write(op, sequence, token);
    }
    if (op.q.rows == 0) return;
    for (const SequenceSpan& sequence : op.sequences) {
      pool().run(op.q.cols / store.layout().head_dim, [&](int head, int /*thread*/) {
        for (int token = 0; token < sequence.num_tokens; ++token) {
          attend(op, store, sequence, token, head);
        }
      });
    }
  }

  void whole_attention(const WholeAttentionOp& op) override {
    for (const TokenRange& group : op.groups) {
      pool().run(op.q.cols / op.head_dim, [&](int head, int /*thread*/) {
        for (int row = group.begin; row < group.end; ++row) attend(op, group, row, head);
      });
    }
  }

 private:
  void multiply(Tensor x, const Weight& weight, Tensor out) {
    constexpr int kOutputsPerTask = 32;
    const CanonicalWeight& canonical = static_cast<const ReferenceWeight&>(weight).canonical;
    pool().run(ceil_div(out.cols, kOutputsPerTask), [&](int task, int /*thread*/) {
      const int first = task * kOutputsPerTask;
      const int count = std::min(kOutputsPerTask, out.cols - first);
      std::vector<float> values(product(count, x.cols));
      const Tensor rows{values.data(), count, x.cols};
      for (int n = 0; n < count; ++n) {
        dequantize_row(canonical, first + n, {rows.row(n), product(x.cols)});
      }
      for (int t = 0; t < x.rows; ++t) {
        for (int n = 0; n < count; ++n) out.row(t)[first + n] = dot(x.row(t), rows.row(n), x.cols);
      }
    });
  }

  void add_delta(Tensor x, const LinearSegment& segment, Tensor out) {
    const Arena::Scope scope(arena());
    const Tensor low_rank = allocate(x.rows, segment.lora_a->rows());
    const Tensor delta = allocate(x.rows, out.cols);
    multiply(x, *segment.lora_a, low_rank);
    multiply(low_rank, *segment.lora_b, delta);
    std::transform(out.data, out.row(out.rows), delta.data, out.data,
                   [&](float base, float change) { return base + change * segment.scale; });
  }
};

}  // namespace

std::unique_ptr<Backend> make_reference_backend(ThreadPool& pool) {
  return std::make_unique<ReferenceBackend>(pool);
}

LogitsMath reference_logits_math() { return {max_or_nan, exp_sum}; }

}  // namespace graft
