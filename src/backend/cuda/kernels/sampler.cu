#include <cfloat>

#include "backend/cuda/kernels/selection.cuh"

namespace graft::cuda {
namespace {

// The top-k and top-p thresholds, which decide the tokens that can be drawn.
struct Cuts {
  unsigned lowest_logit = 0;  // ordered_bits() of the top-k threshold
  RankKey nucleus = 0;        // the smallest ByWeight key that top-p keeps
};

// Samples one row, in the same steps as the host's Sampler. Greedy sampling takes one pass over the
// row and a random draw three. top_k and top_p each add about two.
class RowSampler {
 public:
  GRAFT_DEVICE RowSampler(const SampleArgs& args, SelectionMemory& memory)
      : args_(args), row_(args.rows[blockIdx.x]), vocabulary_(args.vocab_size), memory_(memory) {}

  GRAFT_DEVICE SampleOutcome run() const {
    ScoredToken best = find_best(vocabulary_, logits(), memory_);
    if (!is_finite(best.value)) return {SampleOutcome::kNotFinite};

    const bool has_mask = row_.mask.count > 0;
    const bool is_adjusted = has_mask || row_.adjustment.is_needed;
    const bool scores_processed = row_.scoring.is_processed;
    const float raw_best = best.value;
    int token = row_.known_token;
    const float* scored = logits();
    if (token < 0) {
      const float* values = is_adjusted ? adjusted() : logits();
      if (is_adjusted) {
        adjust();
        best = find_best(vocabulary_, values, memory_);
        if (!is_finite(best.value)) return {SampleOutcome::kNothingAllowed};
      }
      token = best.id;
      if (scores_processed) scored = values;
      if (row_.draw.temperature > 0) {
        const Cuts cuts = weigh(values, best.value);
        token = draw(cuts);
        if (scores_processed) scored = processed_logits(values, cuts);
      }
    }
    if (!row_.scoring.is_needed) return {SampleOutcome::kOk, token};
    if (has_mask && !scores_processed) scored = masked();
    return score(scored, token, raw_best);
  }

 private:
  static GRAFT_DEVICE bool is_finite(float value) { return fabsf(value) <= FLT_MAX; }

  [[nodiscard]] GRAFT_DEVICE const float* logits() const {
    return row_of(args_.logits, blockIdx.x, args_.vocab_size);
  }
  [[nodiscard]] GRAFT_DEVICE float* adjusted() const {
    return row_of(args_.adjusted, blockIdx.x, args_.scratch_stride);
  }
  [[nodiscard]] GRAFT_DEVICE float* weights() const {
    return row_of(args_.weights, blockIdx.x, args_.scratch_stride);
  }

  static GRAFT_DEVICE bool allows(const TableList<std::uint32_t>& mask, int id) {
    const int word = id >> 5;
    return mask.count == 0 || (word < mask.count && (mask.values[word] >> (id & 31) & 1) != 0);
  }

  // Copies the logits to adjusted(), with -inf for masked tokens, or for all if !keeps_any.
  GRAFT_DEVICE const float* masked(bool keeps_any = true) const {
    const TableList<std::uint32_t> mask = row_.mask;
    vocabulary_.transform(logits(), adjusted(), [&](int id, float logit) {
      return keeps_any && allows(mask, id) ? logit : -infinity();
    });
    return adjusted();
  }

  template <class T, class Visit>
  static GRAFT_DEVICE void for_each_listed(TableList<T> list, const Visit& visit) {
#pragma unroll 1
    for (int i = threadIdx.x; i < list.count; i += blockDim.x) visit(list.values[i]);
    __syncthreads();
  }

  GRAFT_DEVICE void adjust() const {
    const SampleRow::Adjustment& adjustment = row_.adjustment;
    masked(adjustment.allowed.count == 0);
    for_each_listed(adjustment.allowed, [&](int id) {
      if (allows(row_.mask, id)) adjusted()[id] = logits()[id];
    });

    int last = -1;
    if (adjustment.has_output) {
      last = adjustment.last_token;
      if (last < 0) last = args_.token_slots[~last];
    }
    bool has_edited_last = false;
    for_each_listed(adjustment.edits, [&](TokenEdit edit) {
      if (edit.id == last) {
        edit.num_outputs = max(edit.num_outputs, 0) + 1;
        has_edited_last = true;
      }
      apply(edit);
    });
    if (__syncthreads_or(has_edited_last) == 0 && last >= 0 && threadIdx.x == 0) {
      apply({last, 0, 1});
    }
    __syncthreads();
    for_each_listed(adjustment.bans, [&](const TokenBan& ban) {
      if (ban.after == TokenBan::kAlways || ban.after == last) adjusted()[ban.id] = -infinity();
    });
  }

  GRAFT_DEVICE void apply(const TokenEdit& edit) const {
    const SampleRow::Adjustment& adjustment = row_.adjustment;
    const float penalty = adjustment.repetition_penalty;
    float logit = adjusted()[edit.id] + edit.bias;
    if (penalty != 1 && edit.num_outputs != TokenEdit::kUnseen && logit != -infinity()) {
      logit = clamped(logit > 0 ? logit / penalty : logit * penalty, -FLT_MAX, FLT_MAX);
    }
    if (edit.num_outputs > 0) {
      logit -= adjustment.frequency_penalty * static_cast<float>(edit.num_outputs) +
               adjustment.presence_penalty;
    }
    adjusted()[edit.id] = logit;
  }

  // Fills weights() with exp((logit - best) / temperature), or 0 where top_k or min_p excludes the
  // token, and returns the thresholds.
  GRAFT_DEVICE Cuts weigh(const float* values, float best) const {
    Cuts cuts;
    if (row_.draw.top_k > 0) {
      // The id is dropped from the key, because top_k keeps every token tied with the k-th.
      cuts.lowest_logit = static_cast<unsigned>(
          select_best<ByLogit>(vocabulary_, values, row_.draw.top_k, -infinity(), memory_) >> 32);
    }
    const float factor = 1 / row_.draw.temperature;
    const float min_p = row_.draw.min_p;
    const Mass top_p = row_.draw.top_p;
    Mass total = 0;
    vocabulary_.transform(values, weights(), [&](int /*id*/, float logit) {
      float weight = expf((logit - best) * factor);
      if (ordered_bits(logit) < cuts.lowest_logit || weight < min_p) weight = 0;
      if (top_p != 0) total += vocabulary_.mass(weight);
      return weight;
    });
    if (top_p == 0) return cuts;

    total = block_sum(total, memory_);
    const Mass nucleus = __umul64hi(top_p, total) + (top_p * total != 0 ? 1 : 0);
    // Tokens below this weight sum to less than half of total - nucleus, so selection skips them.
    const float negligible =
        vocabulary_.weight(total - nucleus) / static_cast<float>(2 * vocabulary_.size());
    cuts.nucleus = select_best<ByWeight>(vocabulary_, weights(), nucleus, negligible, memory_);
    return cuts;
  }

  [[nodiscard]] GRAFT_DEVICE bool is_in_nucleus(int id, float weight, const Cuts& cuts) const {
    return vocabulary_.key(ByWeight::bits(weight), id) >= cuts.nucleus;
  }

  // Inverse-CDF sampling: finds the first id at which the running sum of weights exceeds uniform *
  // total. Each warp sums one range of ids, and then the whole block searches the range that
  // contains the crossing.
  GRAFT_DEVICE int draw(const Cuts& cuts) const {
    const auto mass_of = [&](int id, float weight) {
      return is_in_nucleus(id, weight, cuts) ? vocabulary_.mass(weight) : 0;
    };
    const int num_threads = static_cast<int>(blockDim.x);
    const int per_thread = (vocabulary_.size() + 4 * num_threads - 1) / (4 * num_threads) * 4;
    const int per_warp = per_thread * kWarpSize;
    const int lane = threadIdx.x % kWarpSize;
    const int begin = static_cast<int>(threadIdx.x / kWarpSize) * per_warp;
    const int end = min(begin + per_warp, vocabulary_.size());
    const float* all = weights();

    Mass own = 0;
#pragma unroll 4
    for (int id = begin + 4 * lane; id < end / 4 * 4; id += 4 * kWarpSize) {
      const float4 quad = *reinterpret_cast<const float4*>(all + id);
      own += mass_of(id, quad.x) + mass_of(id + 1, quad.y) + mass_of(id + 2, quad.z) +
             mass_of(id + 3, quad.w);
    }
    if (const int id = end / 4 * 4 + lane; begin <= id && id < end) own += mass_of(id, all[id]);
    own = warp_reduce(own, [](Mass a, Mass b) { return a + b; });
    if (lane != 0) own = 0;

    const Mass target = __umul64hi(row_.draw.uniform, block_sum(own, memory_)) + 1;
    const Crossing range = find_crossing(1, target, memory_, [&](int /*thread*/) { return own; });
    const int first = range.index / kWarpSize * per_warp;
    const int last = min(first + per_warp, vocabulary_.size()) - 1;
    const auto mass_in_range = [&](int index) {
      return first + index <= last ? mass_of(first + index, all[first + index]) : 0;
    };
    const int count = (per_warp + num_threads - 1) / num_threads;
    return first + find_crossing(count, range.needed, memory_, mass_in_range).index;
  }

  // Returns the processed logits: logit / temperature, or -inf for filtered tokens. Without min_p
  // and top_p, a token whose weight underflowed to 0 does not count as filtered.
  GRAFT_DEVICE const float* processed_logits(const float* values, const Cuts& cuts) const {
    const bool cuts_by_weight = row_.draw.min_p > 0 || row_.draw.top_p != 0;
    const float temperature = row_.draw.temperature;
    __syncthreads();
#pragma unroll 1
    for (int id = threadIdx.x; id < vocabulary_.size(); id += blockDim.x) {
      const float logit = values[id];
      const float weight = weights()[id];
      const bool is_cut = cuts_by_weight ? weight == 0 || !is_in_nucleus(id, weight, cuts)
                                         : ordered_bits(logit) < cuts.lowest_logit;
      adjusted()[id] = is_cut ? -infinity() : fminf(logit / temperature, FLT_MAX);
    }
    __syncthreads();
    return adjusted();
  }

  GRAFT_DEVICE SampleOutcome score(const float* values, int token, float raw_best) const {
    const SampleRow::Scoring& scoring = row_.scoring;
    float best = values == logits() ? raw_best : find_best(vocabulary_, values, memory_).value;
    const RankKey own = vocabulary_.key(ordered_bits(values[token]), token);
    Mass total = 0;
    int num_better = 0;
    vocabulary_.for_each(values, [&](int id, float logit) {
      total += vocabulary_.mass(expf(logit - best));
      num_better += vocabulary_.key(ordered_bits(logit), id) > own ? 1 : 0;
    });
    const int rank = 1 + static_cast<int>(block_sum(num_better, memory_));
    float log_total = logf(vocabulary_.weight(block_sum(total, memory_)));
    if (scoring.gives_logits) best = log_total = 0;
    const auto logprob = [&](int id) { return (values[id] - best) - log_total; };

    const int num_top = scoring.num_top;
    if (num_top > 0) list_best(vocabulary_, values, num_top, scoring.out, memory_);
#pragma unroll 1
    for (int i = threadIdx.x; i < num_top + scoring.chosen.count; i += blockDim.x) {
      const int id = i < num_top ? scoring.out[i].id : scoring.chosen.values[i - num_top];
      scoring.out[i] = {id, logprob(id)};
    }
    return {SampleOutcome::kOk, token, logprob(token), rank};
  }

  const SampleArgs& args_;
  const SampleRow& row_;
  Vocabulary vocabulary_;
  SelectionMemory& memory_;
};

}  // namespace

GRAFT_KERNEL(kMaxSampleThreads, 1) sample_rows(const SampleArgs args) {
  __shared__ SelectionMemory memory;
  const SampleOutcome outcome = RowSampler(args, memory).run();
  if (threadIdx.x != 0) return;
  const SampleRow& row = args.rows[blockIdx.x];
  *row.outcome = outcome;
  if (row.token_slot != nullptr) *row.token_slot = outcome.token;
}

}  // namespace graft::cuda
