#include "engine/runner.h"

#include <algorithm>
#include <iterator>

#include "engine/step_driver.h"

namespace graft {
namespace {

// Rows with equal numbers can share a logits tensor. A pooling request's have none.
int num_logits_of(const Sequence& sequence, const Model& model) {
  if (sequence.pooling) return 0;
  return sequence.adapter == nullptr ? model.vocab_size() : sequence.adapter->info().vocab_size;
}

// A step reads the token slots that the previous step wrote, so steps alternate between the two
// halves of the slots.
constexpr int kSlotsPerStep = kNumTokenSlots / 2;

// Whether the host must know a sequence's next token before it can schedule that token.
bool needs_token_on_host(const Sequence& sequence) {
  return sequence.is_constrained || sequence.is_drafting ||
         (sequence.adapter != nullptr && sequence.adapter->has_token_rows());
}

}  // namespace

void Runner::append(const Chunk& chunk, Step& step, std::vector<OutputRow>& output_rows) {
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
    if (index < sequence.first_logits_index()) continue;
    step.output_indexes.push_back(first_row + index - chunk.begin);
    step.output_rows.append(1, sequence.adapter_at(index));
    output_rows.push_back({&sequence, index});
  }
}

void Runner::append_features(std::span<const Chunk> chunks, Step& step) {
  std::vector<Tensor> parts;  // of each image, the features that its chunk needs
  int first_row = 0;
  for (const Chunk& chunk : chunks) {
    for (const PlacedImage& placed : chunk.sequence->images.placed) {
      if (placed.end() <= chunk.begin || placed.begin() >= chunk.end) continue;
      parts.push_back(placed.features->view().slice(placed.num_tokens_before(chunk.begin),
                                                    placed.num_tokens_before(chunk.end)));
      for (const TokenRange& run : placed.runs) {
        const int end = std::min(run.end, chunk.end);
        for (int index = std::max(run.begin, chunk.begin); index < end; ++index) {
          step.image_rows.push_back(first_row + index - chunk.begin);
        }
      }
    }
    first_row += chunk.end - chunk.begin;
  }
  if (step.image_rows.empty()) return;
  step.image_features =
      backend_.allocate(static_cast<int>(step.image_rows.size()), parts.front().cols);
  int row = 0;
  for (const Tensor part : parts) {
    backend_.copy_columns(part, 0, step.image_features.slice(row, row + part.rows));
    row += part.rows;
  }
}

// Calls work(slice, offset of the slice) for each slice of the output rows in `wanted` that can
// share one logits tensor.
template <class Work>
void Runner::for_each_slice(std::span<const OutputRow> output_rows, const Work& work) {
  const auto count = static_cast<int>(output_rows.size());
  for (int begin = 0, end = 0; begin < count; begin = end) {
    const int num_logits = num_logits_of(*output_rows[begin].sequence, model_);
    while (end < std::min(count, begin + kLogitRows) &&
           num_logits_of(*output_rows[end].sequence, model_) == num_logits) {
      ++end;
    }
    if (num_logits == 0) continue;
    const Arena::Scope slice_memory(backend_.arena());
    work(output_rows.subspan(begin, end - begin), begin);
  }
}

void Runner::copy_blocks(const std::vector<BlockCopy>& copies) {
  if (copies.empty()) return;
  if (followers_ != nullptr) followers_->copy_blocks(copies);
  cache_.copy_blocks(copies);
}

void Runner::release_cache() {
  if (followers_ != nullptr) followers_->release_cache();
  cache_.release();
  backend_.trim_memory();
}

void Runner::allocate_cache() {
  try {
    cache_.allocate();
  } catch (const std::bad_alloc&) {
    backend_.trim_memory();
    throw;
  }
  if (followers_ != nullptr) followers_->allocate_cache();
}

Launched Runner::launch(std::vector<Chunk> chunks, Drafter* drafter) {
  std::ranges::sort(chunks, {}, [](const Chunk& chunk) { return row_order_of(*chunk.sequence); });
  const Arena::Scope step_memory(backend_.arena());
  Step step{.rows = {&backend_}, .cache = &cache_, .output_rows = {&backend_}};
  std::vector<OutputRow> output_rows;
  for (const Chunk& chunk : chunks) append(chunk, step, output_rows);
  append_features(chunks, step);
  if (drafter != nullptr) drafter->tap(chunks, step);
  check_weights_();
  if (followers_ != nullptr) followers_->forward(step);
  const Tensor hidden = model_.forward(step);

  Launched launched{.allows_overlap = allows_overlap(output_rows)};
  first_slot_ = kSlotsPerStep - first_slot_;
  for_each_slice(output_rows, [&](std::span<const OutputRow> slice, int first) {
    Rows rows{&backend_};
    for (const OutputRow& row : slice) rows.append(1, row.sequence->adapter_at(row.index));
    if (followers_ != nullptr) followers_->logits(rows, first);
    predict(slice, model_.logits(rows, hidden.slice(first, first + rows.count())), launched);
  });
  if (std::ranges::any_of(chunks,
                          [](const Chunk& chunk) { return chunk.sequence->pooling.has_value(); })) {
    pool(chunks, hidden, launched);
  }
  backend_.submit();
  check_weights_();
  return launched;
}

// Other ranks do not sample, so rank 0 must know each token to send it, which rules out overlap.
bool Runner::allows_overlap(std::span<const OutputRow> output_rows) const {
  if (!is_asynchronous() || followers_ != nullptr) return false;
  int num_open = 0;
  for (const OutputRow& row : output_rows) {
    if (row.sequence->pooling || !row.samples_next_token()) continue;
    if (++num_open > kSlotsPerStep || needs_token_on_host(*row.sequence)) return false;
  }
  return true;
}

Launched Runner::launch_held(std::span<Sequence* const> sequences) {
  std::vector<OutputRow> output_rows;
  for (Sequence* sequence : sequences) {
    const bool is_gated = sequence->is_constrained && sequence->mask.empty();
    if (!sequence->holds_logits || is_gated) continue;
    sequence->holds_logits = false;
    output_rows.push_back({sequence, sequence->num_tokens() - 1});
  }
  Launched launched;
  for_each_slice(output_rows, [&](std::span<const OutputRow> slice, int /*first*/) {
    const auto held = [&](int row) { return slice[row].sequence->held_logits->view(); };
    const Tensor logits = backend_.allocate(static_cast<int>(slice.size()), held(0).cols);
    for (int row = 0; row < logits.rows; ++row) {
      backend_.copy_columns(held(row), 0, logits.slice(row, row + 1));
    }
    sample(slice, logits, launched);
  });
  return launched;
}

std::vector<Prediction> Runner::collect(const Launched& launched) {
  std::vector<Prediction> predictions;
  for (const auto& part : launched.parts) {
    std::ranges::move(part(), std::back_inserter(predictions));
  }
  return predictions;
}

void Runner::predict(std::span<const OutputRow> output_rows, Tensor logits, Launched& launched) {
  const auto is_sampled = [](const OutputRow& row) {
    return !(row.sequence->is_constrained && row.samples_next_token());
  };
  for (int begin = 0, end = 1; begin < logits.rows; begin = end++) {
    Sequence& sequence = *output_rows[begin].sequence;
    if (is_sampled(output_rows[begin])) {
      while (end < logits.rows && is_sampled(output_rows[end])) ++end;
      sample(output_rows.subspan(begin, end - begin), logits.slice(begin, end), launched);
    } else {
      hold(sequence, logits.slice(begin, end));
    }
  }
}

void Runner::pool(std::span<const Chunk> chunks, Tensor hidden, Launched& launched) {
  launched.parts.emplace_back([read = pooler_.launch(chunks, hidden)] {
    std::vector<Prediction> predictions;
    for (auto& [sequence, part] : read()) {
      const auto status = part.is_finite ? Sampled::Status::kOk : Sampled::Status::kNotFinite;
      predictions.push_back({.sequence = sequence, .sampled = {status}, .pooled = std::move(part)});
    }
    return predictions;
  });
}

void Runner::hold(Sequence& sequence, Tensor logits) {
  if (!sequence.held_logits) sequence.held_logits = backend_.allocate_owned(1, logits.cols);
  backend_.copy_columns(logits, 0, sequence.held_logits->view());
  sequence.holds_logits = true;
}

void Runner::sample(std::span<const OutputRow> output_rows, Tensor logits, Launched& launched) {
  std::vector<SampleOp> ops;
  std::vector<Prediction> predictions;
  for (const OutputRow& row : output_rows) {
    ops.push_back(sample_op(row));
    predictions.push_back({row.sequence, !row.samples_next_token()});
    if (!launched.allows_overlap || !row.samples_next_token()) continue;
    const int slot = first_slot_ + static_cast<int>(launched.next_tokens.size());
    ops.back().token_slot = slot;
    launched.next_tokens.push_back({row.sequence, token_in_slot(slot)});
  }
  launched.parts.emplace_back(
      [predictions = std::move(predictions), read = backend_.sample(logits, ops)]() mutable {
        std::vector<Sampled> results = read();
        for (std::size_t i = 0; i < results.size(); ++i) {
          predictions[i].sampled = std::move(results[i]);
        }
        return std::move(predictions);
      });
}

SampleOp Runner::sample_op(const OutputRow& row) const {
  const Sequence& sequence = *row.sequence;
  const SamplingParams& params = *sequence.params;
  if (!row.samples_next_token()) {
    return {.known_token = sequence.tokens[row.index + 1],
            .num_top_logprobs = params.prompt_logprobs,
            .logprobs_mode = logprobs_mode_};
  }
  const auto output = sequence.output().first(row.index + 1 - sequence.num_prompt_tokens);
  const bool is_too_early_to_stop = std::ssize(output) < params.min_tokens;
  return {.num_top_logprobs = params.logprobs,
          .params = &params,
          .prompt = sequence.prompt(),
          .output = output,
          .banned = is_too_early_to_stop ? params.stop_token_ids : std::span<const TokenId>(),
          .seed = sequence.seed,
          .choice_index = sequence.choice_index,
          .logprobs_mode = logprobs_mode_,
          .mask = sequence.mask};
}

}  // namespace graft
