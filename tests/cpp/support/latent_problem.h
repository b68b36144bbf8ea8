#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/backend.h"
#include "support/random_weights.h"

namespace graft::test {

// Latent attention over three sequences of equal length: one on the base weight, one with DoRA and
// a bias, and one with a weight of its own and a LoRA. FP16 holds the latents exactly, and BF16 the
// LoRA factors.
class LatentProblem {
 public:
  static constexpr int kNumSequences = 3;

  LatentProblem(const LatentShape& shape, int latent_dim, int rotated_dim, int length, Form form,
                Random& random, const Grouping& grouping = {16})
      : shape_(shape),
        latent_dim_(latent_dim),
        rotated_dim_(rotated_dim),
        length_(length),
        base_(random_weight(form, num_outputs(), latent_dim, grouping, random)),
        saved_(random_dense(Form::kBf16, num_outputs(), latent_dim, random)),
        a_(random_dense(Form::kBf16, kRank, latent_dim, random)),
        b_(random_dense(Form::kBf16, num_outputs(), kRank, random)),
        gain_(random_floats(num_outputs(), random)),
        bias_(random_floats(num_outputs(), random)),
        q_(random_floats(product(kNumSequences, length, shape.num_heads, shape.key_dim), random)),
        rotated_q_(
            random_floats(product(kNumSequences, length, shape.num_heads, rotated_dim), random)),
        latents_(random_floats(product(kNumSequences, length, latent_dim + rotated_dim), random)) {
    for (float& value : latents_) value = f16_to_float(float_to_f16(value));
    // Keeps the scores near 1, whatever the range of the form's values.
    const std::vector<float> values = dequantized(base_);
    const double energy = std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
    scale_ =
        static_cast<float>(3 / std::sqrt(energy / num_outputs() * shape.key_dim + rotated_dim));
  }

  [[nodiscard]] int out_cols() const { return shape_.num_heads * shape_.value_dim; }

  // The outputs, [sequences, length, out_cols], from steps with `step_tokens` of each sequence.
  std::vector<float> run(Backend& backend, int step_tokens) const {
    const auto base = backend.make_split_weight(base_, shape_, WeightUse::kLayer);
    const auto saved = backend.make_split_weight(saved_, shape_, WeightUse::kLayer);
    const auto a = backend.make_split_weight(a_, shape_, WeightUse::kAdapterA);
    const auto b = backend.make_split_weight(b_, shape_, WeightUse::kAdapterB);
    const auto gain = backend.make_vector(gain_);
    const auto bias = backend.make_vector(bias_);
    const std::array<Projection, kNumSequences> projections = {
        Projection{base.get()},
        {base.get(), {0, 0, a.get(), b.get(), kLoraScale, gain.get(), bias.get()}},
        {saved.get(), {0, 0, a.get(), b.get(), kLoraScale}}};
    const int num_blocks = ceil_div(length_, kBlockSize);
    std::vector<BlockId> blocks(product(kNumSequences, num_blocks));
    std::iota(blocks.rbegin(), blocks.rend(), 0);
    const auto store = backend.make_kv_store(
        {.num_kv_heads = 1, .head_dim = latent_dim_ + rotated_dim_, .latent_dim = latent_dim_},
        kNumSequences * num_blocks);

    std::vector<float> results(product(kNumSequences, length_, out_cols()));
    for (int begin = 0; begin < length_; begin += step_tokens) {
      const Arena::Scope scope(backend.arena());
      const int count = std::min(step_tokens, length_ - begin);
      std::vector<ProjectionSegment> segments;
      std::vector<SequenceSpan> spans;
      for (int i = 0; i < kNumSequences; ++i) {
        segments.push_back({i * count, (i + 1) * count, projections[i]});
        spans.push_back(
            {i * count, count, begin, std::span(blocks).subspan(product(i, num_blocks))});
      }
      const auto upload = [&](std::span<const float> all) {
        const auto cols = static_cast<int>(all.size()) / (kNumSequences * length_);
        const Tensor x = backend.allocate(kNumSequences * count, cols);
        for (int i = 0; i < kNumSequences; ++i) {
          backend.write(all.subspan(product(i * length_ + begin, cols), product(count, cols)),
                        x.slice(i * count, (i + 1) * count));
        }
        return x;
      };
      const Tensor out = backend.allocate(kNumSequences * count, out_cols());
      backend.latent_attention(
          {shape_, upload(q_), upload(rotated_q_), upload(latents_), out, segments, spans, scale_},
          *store);
      for (int i = 0; i < kNumSequences; ++i) {
        std::ranges::copy(backend.read(out.slice(i * count, (i + 1) * count)),
                          &results[product(i * length_ + begin, out_cols())]);
      }
    }
    return results;
  }

  // Compares run()'s result with attention over expanded keys and values, as transformers computes
  // it. Returns the worst sequence's error, relative to the norm of its outputs.
  [[nodiscard]] double error_of(std::span<const float> results) const {
    double worst = 0;
    for (int sequence = 0; sequence < kNumSequences; ++sequence) {
      const std::vector<double> expanded = expand(sequence);
      double error = 0;
      double energy = 0;
      for (int token = 0; token < length_; ++token) {
        for (int head = 0; head < shape_.num_heads; ++head) {
          for (const double expected : attend(expanded, sequence, token, head)) {
            error += std::pow(results.front() - expected, 2);
            energy += expected * expected;
            results = results.subspan(1);
          }
        }
      }
      worst = std::isnan(error) ? INFINITY : std::max(worst, std::sqrt(error / energy));
    }
    return worst;
  }

 private:
  static constexpr int kRank = 3;
  static constexpr float kLoraScale = 0.5F;

  [[nodiscard]] int num_outputs() const { return shape_.num_heads * shape_.head_rows(); }
  [[nodiscard]] const float* latent(int sequence, int token) const {
    return &latents_[product(sequence * length_ + token, latent_dim_ + rotated_dim_)];
  }

  static std::vector<float> dequantized(const CanonicalWeight& weight) {
    std::vector<float> values(product(weight.rows, weight.cols));
    for (int row = 0; row < weight.rows; ++row) {
      dequantize_row(weight, row, std::span(values).subspan(product(row, weight.cols)));
    }
    return values;
  }

  template <class T>
  static double dot(const float* a, const T* b, int count) {
    return std::inner_product(a, a + count, b, 0.0);
  }

  // The up-projection of each of the sequence's latents, [length, outputs].
  [[nodiscard]] std::vector<double> expand(int sequence) const {
    const std::vector<float> weight = dequantized(sequence == 2 ? saved_ : base_);
    const std::vector<float> a = dequantized(a_);
    const std::vector<float> b = dequantized(b_);
    std::vector<double> expanded;
    for (int token = 0; token < length_; ++token) {
      const float* x = latent(sequence, token);
      std::array<double, kRank> low_rank{};
      for (int i = 0; i < kRank; ++i)
        low_rank[i] = dot(&a[product(i, latent_dim_)], x, latent_dim_);
      for (int n = 0; n < num_outputs(); ++n) {
        double sum = dot(&weight[product(n, latent_dim_)], x, latent_dim_);
        if (sequence > 0) sum += kLoraScale * dot(&b[product(n, kRank)], low_rank.data(), kRank);
        expanded.push_back(sequence == 1 ? gain_[n] * sum + bias_[n] : sum);
      }
    }
    return expanded;
  }

  [[nodiscard]] std::vector<double> attend(const std::vector<double>& expanded, int sequence,
                                           int token, int head) const {
    const int query = (sequence * length_ + token) * shape_.num_heads + head;
    std::vector<double> out(shape_.value_dim);
    double total = 0;
    for (int index = 0; index <= token; ++index) {
      const double* key = &expanded[product(index * shape_.num_heads + head, shape_.head_rows())];
      const double score = dot(&q_[product(query, shape_.key_dim)], key, shape_.key_dim) +
                           dot(&rotated_q_[product(query, rotated_dim_)],
                               latent(sequence, index) + latent_dim_, rotated_dim_);
      const double weight = std::exp(score * scale_);
      total += weight;
      for (int i = 0; i < shape_.value_dim; ++i) out[i] += weight * key[shape_.key_dim + i];
    }
    for (double& value : out) value /= total;
    return out;
  }

  LatentShape shape_;
  int latent_dim_;
  int rotated_dim_;
  int length_;
  CanonicalWeight base_, saved_, a_, b_;
  std::vector<float> gain_, bias_, q_, rotated_q_, latents_;
  float scale_ = 1.0F;
};

}  // namespace graft::test
