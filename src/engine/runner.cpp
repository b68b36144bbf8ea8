#include "engine/runner.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace graft {
namespace {

// A token whose logits are needed.
struct Wanted {
  Sequence* sequence;
  int index;
};

const LoraAdapter* adapter_at(const Sequence& sequence, int index) {
  return index >= sequence.adapter_start ? sequence.adapter.get() : sequence.adapter->dormant();
}

void append(const Chunk& chunk, Step& step, std::vector<Wanted>& wanted) {
  Sequence& sequence = *chunk.sequence;
  const int first_row = step.rows.count();
  step.sequences[0].push_back({first_row, chunk.end - chunk.begin, chunk.begin, sequence.blocks});
  for (int index = chunk.begin; index < chunk.end; ++index) {
    step.rows.append(1, adapter_at(sequence, index));
    step.tokens.push_back(sequence.tokens[index]);
    step.positions.push_back({index, index, index});
    if (index < sequence.first_wanted_index()) continue;
    step.wanted_indexes.push_back(first_row + index - chunk.begin);
    step.wanted.append(1, adapter_at(sequence, index));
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

// Rows that agree on this can share a tensor of logits.
std::pair<int, int> outputs_of(const Sequence& sequence, const Model& model) {
  if (sequence.adapter == nullptr) return {0, model.vocab_size()};
  return {sequence.adapter->info().num_labels, sequence.adapter->info().vocab_size};
}

void classify(std::span<const Wanted> wanted, Tensor logits, Backend& backend,
              std::vector<Prediction>& predictions) {
  for (int row = 0; row < logits.rows; ++row) {
    Prediction& prediction = predictions.emplace_back(Prediction{wanted[row].sequence});
    prediction.label_logits = backend.read(logits.slice(row, row + 1));
    if (!std::ranges::all_of(prediction.label_logits, [](float x) { return std::isfinite(x); })) {
      prediction.sampled.status = Sampled::Status::kNotFinite;
    }
  }
}

void sample(std::span<const Wanted> wanted, Tensor logits, Backend& backend,
            std::vector<Prediction>& predictions) {
  std::vector<SampleOp> ops;
  std::ranges::transform(wanted, std::back_inserter(ops), sample_op);
  std::vector<Sampled> results = backend.sample(logits, ops);
  for (std::size_t i = 0; i < results.size(); ++i) {
    predictions.push_back(
        {wanted[i].sequence, ops[i].known_token.has_value(), std::move(results[i])});
  }
}

}  // namespace

std::vector<Prediction> run_step(std::vector<Chunk> chunks, const Model& model, Backend& backend,
                                 KvCache& cache) {
  // Side by side, the rows of one adapter make one segment, and its weights are read once. So are
  // the base's, if the adapters that replace some of them come last.
  std::ranges::sort(chunks, {}, [](const Chunk& chunk) {
    const LoraAdapter* adapter = chunk.sequence->adapter.get();
    return std::pair(adapter != nullptr && adapter->replaces_matrices(), adapter);
  });
  Step step{.rows = {&backend}, .cache = &cache, .wanted = {&backend}};
  step.sequences.resize(1);
  std::vector<Wanted> wanted;
  for (const Chunk& chunk : chunks) append(chunk, step, wanted);

  const Arena::Scope step_memory(backend.arena());
  const Tensor hidden = model.forward(step);

  std::vector<Prediction> predictions;
  for (int begin = 0, end = 0; begin < hidden.rows; begin = end) {
    const Arena::Scope slice_memory(backend.arena());
    const Sequence& first = *wanted[begin].sequence;
    Rows rows{&backend};
    for (; end < std::min(hidden.rows, begin + kLogitRows); ++end) {
      if (outputs_of(*wanted[end].sequence, model) != outputs_of(first, model)) break;
      rows.append(1, adapter_at(*wanted[end].sequence, wanted[end].index));
    }
    (first.classify ? classify : sample)(std::span(wanted).subspan(begin, end - begin),
                                         model.logits(rows, hidden.slice(begin, end)), backend,
                                         predictions);
  }
  return predictions;
}

}  // namespace graft
