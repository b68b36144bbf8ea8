#include "engine/runner.h"

#include <algorithm>

namespace graft {
namespace {

// A token whose logits are needed.
struct Wanted {
  Sequence* sequence;
  int index;
};

void append(const Chunk& chunk, Step& step, std::vector<Wanted>& wanted) {
  Sequence& sequence = *chunk.sequence;
  const int first_row = step.rows.count();
  step.rows.append(chunk.end - chunk.begin, sequence.adapter.get());
  step.sequences.push_back({first_row, chunk.end - chunk.begin, chunk.begin, sequence.blocks});
  for (int index = chunk.begin; index < chunk.end; ++index) {
    step.tokens.push_back(sequence.tokens[index]);
    step.positions.push_back(index);
    if (index < sequence.first_wanted_index()) continue;
    step.wanted_indexes.push_back(first_row + index - chunk.begin);
    step.wanted.append(1, sequence.adapter.get());
    wanted.push_back({&sequence, index});
  }
}

SampleOp sample_op(const Wanted& wanted) {
  const Sequence& sequence = *wanted.sequence;
  const SamplingParams& params = sequence.params;
  if (wanted.index + 1 < sequence.num_tokens()) {
    return {sequence.tokens[wanted.index + 1], params.prompt_logprobs};
  }
  const bool is_too_early_to_stop = std::ssize(sequence.output()) < params.min_tokens;
  return {.num_top_logprobs = params.logprobs,
          .params = &params,
          .prompt = sequence.prompt(),
          .output = sequence.output(),
          .banned = is_too_early_to_stop ? sequence.stop_token_ids : std::span<const TokenId>(),
          .seed = sequence.seed};
}

}  // namespace

std::vector<Prediction> run_step(std::vector<Chunk> chunks, const Model& model, Backend& backend,
                                 KvCache& cache) {
  // Side by side, the rows of one adapter make one segment, and its weights are read once.
  std::ranges::sort(chunks, {}, [](const Chunk& chunk) { return chunk.sequence->adapter.get(); });
  Step step{.rows = {&backend}, .cache = &cache, .wanted = {&backend}};
  std::vector<Wanted> wanted;
  for (const Chunk& chunk : chunks) append(chunk, step, wanted);

  const Arena::Scope step_memory(backend.arena());
  const Tensor hidden = model.forward(step);

  std::vector<Prediction> predictions;
  for (int begin = 0; begin < hidden.rows; begin += kLogitRows) {
    const Arena::Scope slice_memory(backend.arena());
    const int end = std::min(hidden.rows, begin + kLogitRows);
    Rows rows{&backend};
    std::vector<SampleOp> ops;
    for (int row = begin; row < end; ++row) {
      rows.append(1, wanted[row].sequence->adapter.get());
      ops.push_back(sample_op(wanted[row]));
    }
    std::vector<Sampled> results =
        backend.sample(model.logits(rows, hidden.slice(begin, end)), ops);
    for (std::size_t i = 0; i < results.size(); ++i) {
      predictions.push_back(
          {wanted[begin + i].sequence, ops[i].known_token.has_value(), std::move(results[i])});
    }
  }
  return predictions;
}

}  // namespace graft
