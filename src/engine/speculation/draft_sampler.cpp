#include "engine/speculation/draft_sampler.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <limits>

#include "lora/lora_adapter.h"

namespace graft {

int DraftSampler::vocab_size_of(const Sequence& sequence) const {
  return sequence.adapter ? sequence.adapter->info().vocab_size : vocab_size_;
}

// Gives the logits a column for each of `width` tokens, since sampling parameters may name any.
Tensor DraftSampler::in_vocabulary(Tensor logits, int width) {
  const bool is_mapped = !token_of_logit_.empty();
  if (!is_mapped && logits.cols == width) return logits;
  // A head's vocabulary may be padded further than the target's.
  const int padded = std::max(width, mapped_width_);
  const Tensor all = backend_.allocate(logits.rows, padded);
  if (!is_mapped && logits.cols > width) {
    backend_.copy_columns(logits, 0, all);
    return all;
  }
  if (!impossible_ || impossible_->view().cols < padded) {
    impossible_ = backend_.allocate_owned(1, padded);
    backend_.write(std::vector(padded, -std::numeric_limits<float>::infinity()),
                   impossible_->view());
  }
  backend_.gather_rows({impossible_->view().data, 1, padded}, std::vector(logits.rows, 0), all);
  if (is_mapped) {
    backend_.scatter_columns(logits, token_of_logit_, all);
  } else {
    backend_.place_columns(logits, 0, all);
  }
  return all;
}

std::vector<DraftSampler::Result> DraftSampler::sample(Tensor logits, std::span<const Row> rows) {
  std::deque<std::vector<TokenId>> outputs;
  std::deque<SamplingParams> greedy_params;
  std::vector<SampleOp> ops;
  int width = 0;
  for (const auto& [sequence, draft] : rows) {
    width = std::max(width, vocab_size_of(*sequence));
    auto& output = outputs.emplace_back(sequence->output().begin(), sequence->output().end());
    for (const Guess& guess : draft) output.push_back(guess.token);
    const SamplingParams* params = sequence->params.get();
    if (is_greedy_) {
      greedy_params.emplace_back(*params).temperature = 0;
      params = &greedy_params.back();
    }
    const bool is_too_early_to_stop = std::ssize(output) < params->min_tokens;
    ops.push_back(
        {.num_top_logprobs = 0,
         .params = params,
         .prompt = sequence->prompt(),
         .output = output,
         .banned = is_too_early_to_stop ? params->stop_token_ids : std::span<const TokenId>(),
         .seed = sequence->seed,
         .choice_index = sequence->choice_index});
  }
  std::vector<Result> results;
  for (const Sampled& sampled : backend_.sample(in_vocabulary(logits, width), ops)()) {
    const int vocab_size = vocab_size_of(*rows[results.size()].sequence);
    Result& result = results.emplace_back();
    result.is_finite = sampled.status != Sampled::Status::kNotFinite;
    if (sampled.status == Sampled::Status::kOk && sampled.token.token_id < vocab_size) {
      result.guess = {sampled.token.token_id, std::exp(sampled.token.logprob)};
    }
  }
  return results;
}

}  // namespace graft
