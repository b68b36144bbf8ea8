#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/small_floats.h"
#include "support.h"

namespace graft::test {

struct Heads {
  int num_heads = 0;
  int num_kv_heads = 0;
  int head_dim = 0;
  AttentionWindow attention_window;
  KvType type = KvType::kAuto;
  int latent_dim = 0;
};

inline std::ostream& operator<<(std::ostream& out, const Heads& heads) {
  return out << heads.num_heads << "/" << heads.num_kv_heads << " heads of " << heads.head_dim
             << ", window " << heads.attention_window.window.value_or(0) << ", chunk "
             << heads.attention_window.chunk.value_or(0) << ", type "
             << static_cast<int>(heads.type);
}

// One sequence in scattered blocks. Its scores have a standard deviation of 1, and FP16 holds its
// keys and values exactly.
struct AttentionProblem {
  AttentionProblem(const Heads& shape, int length, Random& random)
      : heads(shape),
        num_tokens(length),
        layout{shape.num_kv_heads,
               shape.head_dim,
               shape.type,
               {0.25F},
               random_floats(shape.num_kv_heads, random),
               shape.latent_dim},
        scale(3 / std::sqrt(static_cast<float>(shape.head_dim))),
        q(random_floats(product(length, q_cols()), random)),
        k(random_floats(product(length, kv_cols()), random)),
        v(random_floats(k.size(), random)),
        blocks(ceil_div(length, kBlockSize)) {
    for (float& each : layout.value_scales) each = std::abs(each) + 0.1F;
    for (std::vector<float>* values : {&k, &v}) {
      for (float& value : *values) value = f16_to_float(float_to_f16(value));
    }
    std::iota(blocks.begin(), blocks.end(), 0);
    std::ranges::shuffle(blocks, random);
  }

  [[nodiscard]] int q_cols() const { return heads.num_heads * heads.head_dim; }
  [[nodiscard]] int out_cols() const { return heads.num_heads * layout.value_dim(); }
  [[nodiscard]] int kv_cols() const { return heads.num_kv_heads * heads.head_dim; }

  [[nodiscard]] std::unique_ptr<KvStore> make_store(const Backend& backend) const {
    return backend.make_kv_store(layout, static_cast<int>(blocks.size()));
  }

  enum Work { kStores = 1, kAttends = 2, kBoth = 3 };

  // One op, whose rows are the tokens of `spans` in order. Their first_row is filled in.
  std::vector<float> step(Backend& backend, KvStore& store, std::vector<SequenceSpan> spans,
                          Work work = kBoth) const {
    int num_rows = 0;
    for (SequenceSpan& span : spans) {
      span.first_row = std::exchange(num_rows, num_rows + span.num_tokens);
    }
    const auto gather = [&](const std::vector<float>& all, int cols, Work needed_by) {
      if ((work & needed_by) == 0) return Operand(backend, 0, cols);
      std::vector<float> rows;
      for (const SequenceSpan& span : spans) {
        const float* first = all.data() + product(span.first_index, cols);
        rows.insert(rows.end(), first, first + product(span.num_tokens, cols));
      }
      return Operand(backend, num_rows, cols, rows);
    };
    const Operand queries = gather(q, q_cols(), kAttends);
    const Operand keys = gather(k, kv_cols(), kStores);
    const Operand values = gather(v, kv_cols(), kStores);
    const Operand logits =
        sinks.empty() ? Operand(backend, 0, 1) : gather(sinks, heads.num_heads, kAttends);
    const Operand out(backend, queries.tensor().rows, out_cols());
    backend.attention({queries.tensor(), keys.tensor(), values.tensor(), out.tensor(), spans, scale,
                       heads.attention_window, !images.empty(), score_cap, logits.tensor()},
                      store);
    return out.read();
  }

  [[nodiscard]] SequenceSpan span(int begin, int end) const {
    return {0, end - begin, begin, blocks, images};
  }

  // Caches the tokens before `first`, then returns the outputs of the rest, `step_tokens` per step.
  std::vector<float> run(Backend& backend, int first = 0, int step_tokens = 1 << 20) const {
    const auto store = make_store(backend);
    step(backend, *store, {span(0, first)}, kStores);
    std::vector<float> results;
    for (int begin = first; begin < num_tokens; begin += step_tokens) {
      const auto out =
          step(backend, *store, {span(begin, std::min(num_tokens, begin + step_tokens))});
      results.insert(results.end(), out.begin(), out.end());
    }
    return results;
  }

  [[nodiscard]] std::span<const float> rows(const std::vector<float>& results, int begin,
                                            int end) const {
    return std::span(results).subspan(product(begin, out_cols()), product(end - begin, out_cols()));
  }

  Heads heads;
  int num_tokens;
  KvLayout layout;
  float scale;
  std::vector<float> q, k, v;
  std::vector<BlockId> blocks;
  std::vector<TokenRange> images;
  std::optional<float> score_cap;
  std::vector<float> sinks;
};

}  // namespace graft::test
