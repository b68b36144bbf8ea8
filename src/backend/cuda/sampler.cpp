#include "backend/cuda/kernels/sampler.h"

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/kernels/rows.h"
#include "backend/sampling.h"

namespace graft::cuda {
namespace {

static_assert(static_cast<int>(Sampled::Status::kNotFinite) == SampleOutcome::kNotFinite &&
              static_cast<int>(Sampled::Status::kNothingAllowed) == SampleOutcome::kNothingAllowed);

template <class Values>
TableList<typename Values::value_type> put_list(Stream& stream, const Values& values) {
  if (values.empty()) return {};
  return {stream.put_variable(values), static_cast<int>(values.size())};
}

// Merges a row's biases, prompt and output into one edit for each token, so that no two threads
// change the same logit.
class TokenEditList {
 public:
  std::span<const TokenEdit> collect(const SampleOp& op, int vocab_size) {
    const SamplingParams& params = *op.params;
    edits_.clear();
    places_.resize(vocab_size);
    for (const auto& [id, bias] : params.logit_bias) edit_of(id).bias = bias;
    if (params.repetition_penalty != 1.0F) {
      for (const TokenId id : op.prompt) edit_of(id).num_outputs = 0;
    }
    if (has_penalties(params) && !op.output.empty()) {
      for (const TokenId id : op.output.first(op.output.size() - 1)) {
        int& count = edit_of(id).num_outputs;
        count = std::max(count, 0) + 1;
      }
    }
    return edits_;
  }

 private:
  TokenEdit& edit_of(TokenId id) {
    std::uint32_t& place = places_[id];
    if (place < edits_.size() && edits_[place].id == id) return edits_[place];
    place = static_cast<std::uint32_t>(edits_.size());
    return edits_.emplace_back(TokenEdit{id});
  }

  std::vector<TokenEdit> edits_;
  std::vector<std::uint32_t> places_;  // each token's index in edits_; may be stale
};

// The host matches a bad word's prefix against all output tokens but the last, which it may not
// know yet. The kernel compares that last token with TokenBan::after.
std::vector<TokenBan> token_bans_of(const SampleOp& op, int vocab_size) {
  std::vector<TokenBan> bans;
  for (const std::vector<TokenId>& word : op.params->bad_words) {
    const auto start = std::span(word).first(word.size() - 1);
    if (start.empty()) {
      bans.push_back({word.back()});
    } else if (start.size() <= op.output.size() &&
               std::equal(start.begin(), start.end() - 1, op.output.last(start.size()).begin())) {
      bans.push_back({word.back(), start.back()});
    }
  }
  for (const TokenId id : op.banned) {
    if (id >= 0 && id < vocab_size) bans.push_back({id});
  }
  return bans;
}

SampleRow::Adjustment put_adjustment(CudaBackend& backend, const SampleOp& op, int vocab_size) {
  if (!adjusts_logits(op)) return {};
  const SamplingParams& params = *op.params;
  Stream& stream = backend.stream();
  return {.is_needed = true,
          .has_output = !op.output.empty(),
          .last_token = op.output.empty() ? 0 : op.output.back(),
          .repetition_penalty = params.repetition_penalty,
          .frequency_penalty = params.frequency_penalty,
          .presence_penalty = params.presence_penalty,
          .allowed = put_list(stream, params.allowed_token_ids),
          .edits = put_list(stream, backend.state<TokenEditList>().collect(op, vocab_size)),
          .bans = put_list(stream, token_bans_of(op, vocab_size))};
}

SampleRow::Draw draw_of(const SampleOp& op, int vocab_size) {
  const SamplingParams& params = *op.params;
  if (is_greedy(params)) return {};
  const auto in_units = [](double fraction) {
    return static_cast<std::uint64_t>(fraction * 0x1p64);
  };
  return {.temperature = temperature_of(params),
          .min_p = params.min_p,
          .top_k = has_top_k(params, vocab_size) ? params.top_k : 0,
          .top_p = params.top_p < 1.0F ? std::max<std::uint64_t>(in_units(params.top_p), 1) : 0,
          .uniform = in_units(uniform_of(op))};
}

// The caller fills in `out`.
SampleRow::Scoring put_scoring(Stream& stream, const SampleOp& op, int vocab_size) {
  if (!op.num_top_logprobs) return {};
  SampleRow::Scoring scoring{.is_needed = true,
                             .is_processed = op.logprobs_mode.is_processed && !op.known_token,
                             .gives_logits = op.logprobs_mode.gives_logits,
                             .num_top = std::min(*op.num_top_logprobs, vocab_size)};
  if (!op.known_token) scoring.chosen = put_list(stream, op.params->logprob_token_ids);
  return scoring;
}

SampleRow put_sample_row(CudaBackend& backend, const SampleOp& op, int vocab_size) {
  Stream& stream = backend.stream();
  SampleRow row{.mask = put_list(stream, op.mask), .scoring = put_scoring(stream, op, vocab_size)};
  if (op.known_token) {
    row.known_token = *op.known_token;
  } else {
    row.adjustment = put_adjustment(backend, op, vocab_size);
    row.draw = draw_of(op, vocab_size);
  }
  if (op.token_slot) row.token_slot = stream.token_slots() + *op.token_slot;
  return row;
}

std::size_t num_scores_of(const SampleRow& row) {
  return product(row.scoring.num_top) + product(row.scoring.chosen.count);
}

Sampled to_sampled(const SampleOutcome& outcome, std::span<const ScoredToken> scores, int num_top) {
  Sampled sampled{static_cast<Sampled::Status>(outcome.status),
                  {outcome.token, outcome.logprob, outcome.rank}};
  if (sampled.status != Sampled::Status::kOk) return sampled;
  for (const auto& [id, logprob] : scores.first(num_top)) {
    sampled.token.top_token_ids.push_back(id);
    sampled.token.top_logprobs.push_back(logprob);
  }
  for (const ScoredToken& chosen : scores.subspan(num_top)) {
    sampled.token.chosen_logprobs.push_back(chosen.value);
  }
  return sampled;
}

}  // namespace

// The launch and its scratch memory depend only on the shape of the logits. All per-request
// parameters are in the stream's table, so they do not prevent graph replay.
Pending<std::vector<Sampled>> CudaBackend::sample(Tensor logits, std::span<const SampleOp> ops) {
  const int vocab_size = logits.cols;
  std::vector<SampleRow> rows;
  std::size_t num_scores = 0;
  for (const SampleOp& op : ops) {
    num_scores += num_scores_of(rows.emplace_back(put_sample_row(*this, op, vocab_size)));
  }
  const Result<SampleOutcome> outcomes = stream_.result<SampleOutcome>(rows.size());
  const Result<ScoredToken> scores = stream_.result<ScoredToken>(num_scores);
  for (std::size_t i = 0, first = 0; i < rows.size(); first += num_scores_of(rows[i++])) {
    rows[i].outcome = outcomes.device + i;
    rows[i].scoring.out = scores.device + first;
  }

  const Arena::Scope scratch(arena());
  const int stride = round_up(vocab_size, 4);
  const auto num_threads = static_cast<int>(std::bit_ceil<unsigned>(
      std::clamp(ceil_div(vocab_size, kStripColsPerThread), 32, kMaxSampleThreads)));
  stream_.launch("sample_rows", {{logits.rows}, num_threads},
                 SampleArgs{logits.data, stream_.put(rows), stream_.token_slots(),
                            allocate(logits.rows, stride).data, allocate(logits.rows, stride).data,
                            stride, vocab_size});

  return [outcomes, scores, rows = std::move(rows)] {
    const std::span<const SampleOutcome> all = outcomes.get();
    std::span<const ScoredToken> unread = scores.get();
    std::vector<Sampled> results;
    for (std::size_t i = 0; i < rows.size(); ++i) {
      const std::size_t count = num_scores_of(rows[i]);
      results.push_back(to_sampled(all[i], unread.first(count), rows[i].scoring.num_top));
      unread = unread.subspan(count);
    }
    return results;
  };
}

}  // namespace graft::cuda
