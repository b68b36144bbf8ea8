#include "engine/runner.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "vision/vision.h"

namespace graft {
namespace {

// Rows that agree on this can share a tensor of logits.
std::pair<int, int> outputs_of(const Sequence& sequence, const Model& model) {
  if (sequence.adapter == nullptr) return {0, model.vocab_size()};
  return {sequence.adapter->info().num_labels, sequence.adapter->info().vocab_size};
}

Prediction classify(Sequence* sequence, std::vector<float> logits) {
  const bool is_finite = std::ranges::all_of(logits, [](float x) { return std::isfinite(x); });
  return {.sequence = sequence,
          .sampled = {is_finite ? Sampled::Status::kOk : Sampled::Status::kNotFinite},
          .label_logits = std::move(logits)};
}

}  // namespace

void Runner::append(const Chunk& chunk, Step& step, std::vector<Wanted>& wanted) {
  Sequence& sequence = *chunk.sequence;
  const int first_row = step.rows.count();
  step.sequences.resize(sequence.cache.tables.size());
  for (std::size_t group = 0; group < step.sequences.size(); ++group) {
    step.sequences[group].push_back({first_row, chunk.end - chunk.begin, chunk.begin,
                                     sequence.cache.tables[group].ids, sequence.images.whole});
  }
  if (chunk.state) step.states.emplace_back(*chunk.state).first_row = first_row;
  for (int index = chunk.begin; index < chunk.end; ++index) {
    step.rows.append(1, sequence.adapter_at(index));
    step.tokens.push_back(sequence.tokens[index]);
    step.positions.push_back(sequence.images.position_of(index));
    if (index < sequence.first_wanted_index()) continue;
    step.wanted_indexes.push_back(first_row + index - chunk.begin);
    step.wanted.append(1, sequence.adapter_at(index));
    wanted.push_back({&sequence, index});
  }
}

void Runner::append_features(std::span<const Chunk> chunks, Step& step) {
  std::vector<std::span<const float>> features;  // of each image row
  int first_row = 0;
  for (const Chunk& chunk : chunks) {
    for (const PlacedImage& placed : chunk.sequence->images.placed) {
      if (placed.end() <= chunk.begin || placed.begin() >= chunk.end) continue;
      std::span<const float> rest = *placed.features;
      const std::size_t width = rest.size() / placed.image->info().num_tokens;
      for (const TokenRange& run : placed.runs) {
        for (int index = run.begin; index < run.end; ++index, rest = rest.subspan(width)) {
          if (index < chunk.begin || index >= chunk.end) continue;
          step.image_rows.push_back(first_row + index - chunk.begin);
          features.push_back(rest.first(width));
        }
      }
    }
    first_row += chunk.end - chunk.begin;
  }
  if (features.empty()) return;
  step.image_features = backend_.allocate(static_cast<int>(features.size()),
                                          static_cast<int>(features.front().size()));
  for (int row = 0; row < step.image_features.rows; ++row) {
    backend_.write(features[row], step.image_features.slice(row, row + 1));
  }
}

// Calls work(slice, the index of its first) for slices of `wanted` that share a tensor of logits.
template <class Work>
void Runner::for_each_slice(std::span<const Wanted> wanted, const Work& work) {
  const auto count = static_cast<int>(wanted.size());
  for (int begin = 0, end = 0; begin < count; begin = end) {
    const auto outputs = outputs_of(*wanted[begin].sequence, model_);
    while (end < std::min(count, begin + kLogitRows) &&
           outputs_of(*wanted[end].sequence, model_) == outputs) {
      ++end;
    }
    const Arena::Scope slice_memory(backend_.arena());
    work(wanted.subspan(begin, end - begin), begin);
  }
}

void Runner::copy_blocks(const std::vector<BlockCopy>& copies) {
  if (copies.empty()) return;
  if (followers_ != nullptr) followers_->copy_blocks(copies);
  cache_.copy_blocks(copies);
}

std::vector<Prediction> Runner::run(std::vector<Chunk> chunks) {
  // Side by side, the rows of one adapter make one segment, and its weights are read once. So are
  // the base's, if the adapters that replace some of them come last.
  std::ranges::sort(chunks, {}, [](const Chunk& chunk) {
    const LoraAdapter* adapter = chunk.sequence->adapter.get();
    return std::tuple(adapter != nullptr && adapter->replaces_matrices(), adapter,
                      chunk.sequence->is_constrained);
  });
  const Arena::Scope step_memory(backend_.arena());
  Step step{.rows = {&backend_}, .cache = &cache_, .wanted = {&backend_}};
  std::vector<Wanted> wanted;
  for (const Chunk& chunk : chunks) append(chunk, step, wanted);
  append_features(chunks, step);
  if (followers_ != nullptr) followers_->forward(step);
  const Tensor hidden = model_.forward(step);

  std::vector<Prediction> predictions;
  for_each_slice(wanted, [&](std::span<const Wanted> slice, int first) {
    Rows rows{&backend_};
    for (const Wanted& row : slice) rows.append(1, row.sequence->adapter_at(row.index));
    if (followers_ != nullptr) followers_->logits(rows, first);
    predict(slice, model_.logits(rows, hidden.slice(first, first + rows.count())), predictions);
  });
  return predictions;
}

std::vector<Prediction> Runner::sample_held(std::span<Sequence* const> sequences) {
  std::vector<Wanted> wanted;
  for (Sequence* sequence : sequences) {
    const bool is_gated = sequence->is_constrained && sequence->mask.empty();
    if (sequence->held_logits.empty() || is_gated) continue;
    wanted.push_back({sequence, sequence->num_tokens() - 1});
  }
  std::vector<Prediction> predictions;
  for_each_slice(wanted, [&](std::span<const Wanted> slice, int /*first*/) {
    const Tensor logits = backend_.allocate(
        static_cast<int>(slice.size()), static_cast<int>(slice[0].sequence->held_logits.size()));
    for (int row = 0; row < logits.rows; ++row) {
      backend_.write(std::exchange(slice[row].sequence->held_logits, {}),
                     logits.slice(row, row + 1));
    }
    sample(slice, logits, predictions);
  });
  return predictions;
}

void Runner::predict(std::span<const Wanted> wanted, Tensor logits,
                     std::vector<Prediction>& predictions) {
  const auto is_sampled = [](const Wanted& row) {
    return !row.sequence->classify && !(row.sequence->is_constrained && row.is_open());
  };
  for (int begin = 0, end = 1; begin < logits.rows; begin = end++) {
    Sequence* sequence = wanted[begin].sequence;
    if (is_sampled(wanted[begin])) {
      while (end < logits.rows && is_sampled(wanted[end])) ++end;
      sample(wanted.subspan(begin, end - begin), logits.slice(begin, end), predictions);
    } else if (sequence->classify) {
      predictions.push_back(classify(sequence, backend_.read(logits.slice(begin, end))));
    } else {
      sequence->held_logits = backend_.read(logits.slice(begin, end));
    }
  }
}

void Runner::sample(std::span<const Wanted> wanted, Tensor logits,
                    std::vector<Prediction>& predictions) {
  std::vector<SampleOp> ops(wanted.size());
  std::ranges::transform(wanted, ops.begin(), [&](const Wanted& row) { return sample_op(row); });
  std::vector<Sampled> results = backend_.sample(logits, ops)();
  for (std::size_t i = 0; i < results.size(); ++i) {
    predictions.push_back({wanted[i].sequence, !wanted[i].is_open(), std::move(results[i])});
  }
}

SampleOp Runner::sample_op(const Wanted& wanted) const {
  const Sequence& sequence = *wanted.sequence;
  const SamplingParams& params = sequence.params;
  if (!wanted.is_open()) {
    return {.known_token = sequence.tokens[wanted.index + 1],
            .num_top_logprobs = params.prompt_logprobs,
            .logprobs_mode = logprobs_mode_};
  }
  const auto output = sequence.output().first(wanted.index + 1 - sequence.num_prompt_tokens);
  const bool is_too_early_to_stop = std::ssize(output) < params.min_tokens;
  return {.num_top_logprobs = params.logprobs,
          .params = &params,
          .prompt = sequence.prompt(),
          .output = output,
          .banned = is_too_early_to_stop ? sequence.stop_token_ids : std::span<const TokenId>(),
          .seed = sequence.seed,
          .logprobs_mode = logprobs_mode_,
          .mask = sequence.mask};
}

}  // namespace graft
