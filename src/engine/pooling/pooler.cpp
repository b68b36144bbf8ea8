#include "engine/pooling/pooler.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <numeric>
#include <utility>

namespace graft {
namespace {

int length_of(TokenRange range) { return range.end - range.begin; }

float weight_of_token(PoolingMode mode, TokenRange pooled, int index) {
  const double count = length_of(pooled);
  if (mode == PoolingMode::kMean) return static_cast<float>(1 / count);
  if (mode == PoolingMode::kMeanSqrtLength) return static_cast<float>(1 / std::sqrt(count));
  return static_cast<float>((index + 1) / (count * (pooled.begin + 1.0 + pooled.end) / 2));
}

// One chunk's share in pooling an input.
struct PooledSpan {
  TokenRange pooled;  // of the whole input
  TokenRange tokens;  // of the chunk, and among the above
  Tensor states;      // a row for each of `tokens`

  [[nodiscard]] bool is_first() const { return tokens.begin == pooled.begin; }
  [[nodiscard]] bool is_last() const { return tokens.end == pooled.end; }
};

void add_weighted(Backend& backend, PoolingMode mode, const PooledSpan& span, Tensor sum) {
  const Arena::Scope temporaries(backend.arena());
  Tensor terms = span.states;
  std::vector<float> weights;
  if (!span.is_first()) {
    terms = backend.allocate(span.states.rows + 1, sum.cols);
    backend.copy_columns(sum, 0, terms.slice(0, 1));
    backend.copy_columns(span.states, 0, terms.slice(1, terms.rows));
    weights.push_back(1.0F);
  }
  for (int index = span.tokens.begin; index < span.tokens.end; ++index) {
    weights.push_back(weight_of_token(mode, span.pooled, index));
  }
  std::vector<int> rows(terms.rows);
  std::iota(rows.begin(), rows.end(), 0);
  backend.mix_rows(terms, rows, weights, sum);
}

// Few models pool this way, so it runs on the host and has no op.
void raise_to_maximum(Backend& backend, const PooledSpan& span, Tensor out) {
  const std::vector<float> states = backend.read(span.states);
  std::vector<float> largest =
      span.is_first() ? std::vector(states.begin(), states.begin() + out.cols) : backend.read(out);
  for (int row = 0; row < span.states.rows; ++row) {
    for (int col = 0; col < out.cols; ++col) {
      const float value = states[product(row, out.cols) + col];
      if (value > largest[col] || std::isnan(value)) largest[col] = value;
    }
  }
  backend.write(largest, out);
}

// `out` is one row, which holds what the earlier chunks gave.
void pool_span(Backend& backend, PoolingMode mode, const PooledSpan& span, Tensor out) {
  const Tensor states = span.states;
  if (mode == PoolingMode::kFirst) {
    if (span.is_first()) backend.copy_columns(states.slice(0, 1), 0, out);
  } else if (mode == PoolingMode::kLast) {
    if (span.is_last()) backend.copy_columns(states.slice(states.rows - 1, states.rows), 0, out);
  } else if (mode == PoolingMode::kMax) {
    raise_to_maximum(backend, span, out);
  } else {
    add_weighted(backend, mode, span, out);
  }
}

PooledSpan span_of(const Chunk& chunk, Tensor hidden, int& next_row) {
  const TokenRange tokens = output_tokens_of(chunk);
  const int first_row = std::exchange(next_row, next_row + length_of(tokens));
  return {chunk.sequence->pooling->pooled, tokens, hidden.slice(first_row, next_row)};
}

bool share_head(const Sequence& a, const Sequence& b) {
  return a.adapter == b.adapter && a.task() == b.task();
}

}  // namespace

TokenRange output_tokens_of(const Chunk& chunk) {
  const Sequence& sequence = *chunk.sequence;
  const int end = sequence.pooling ? std::min(chunk.end, sequence.pooling->pooled.end) : chunk.end;
  return {std::min(std::max(chunk.begin, sequence.first_logits_index()), end), end};
}

Pending<std::vector<PooledResult>> Pooler::launch(std::span<const Chunk> chunks, Tensor hidden) {
  std::vector<Pending<std::vector<PooledResult>>> groups;
  int row = 0;
  for (std::size_t begin = 0, end = 0; begin < chunks.size(); begin = end) {
    const Sequence& sequence = *chunks[begin].sequence;
    const int first_row = row;
    std::vector<Chunk> with_rows;
    for (; end < chunks.size() && share_head(sequence, *chunks[end].sequence); ++end) {
      const int count = length_of(output_tokens_of(chunks[end]));
      row += count;
      if (sequence.pooling && count > 0) with_rows.push_back(chunks[end]);
    }
    if (!with_rows.empty()) groups.push_back(launch_alike(with_rows, hidden.slice(first_row, row)));
  }
  return [groups = std::move(groups)] {
    std::vector<PooledResult> results;
    for (const auto& group : groups) std::ranges::move(group(), std::back_inserter(results));
    return results;
  };
}

Pending<std::vector<PooledResult>> Pooler::launch_alike(std::span<const Chunk> chunks,
                                                        Tensor hidden) {
  const Arena::Scope temporaries(backend_.arena());
  const LoraAdapter* adapter = chunks.front().sequence->adapter.get();
  const Task task = chunks.front().sequence->task();
  std::vector<int> num_rows;  // of x, for each chunk
  Tensor x = is_by_token(task) ? pick_tokens(chunks, hidden, num_rows)
                               : pool_inputs(chunks, hidden, num_rows);
  if (x.rows > 0 && heads_.has_layers(adapter, task)) {
    if (followers_ != nullptr) followers_->run_head(adapter, task, backend_.read(x), x.rows);
    x = heads_(backend_, adapter, task, x);
  }

  std::vector<PooledResult> results;
  for (const Chunk& chunk : chunks) {
    const PooledSpan span{chunk.sequence->pooling->pooled, output_tokens_of(chunk)};
    results.push_back({chunk.sequence, {.is_first = span.is_first(), .is_last = span.is_last()}});
  }
  if (x.rows == 0) return [results = std::move(results)] { return results; };
  return [results = std::move(results), num_rows = std::move(num_rows), cols = x.cols,
          read = backend_.read_later(x)]() mutable {
    const std::vector<float> all = read();
    std::span<const float> rest = all;
    for (std::size_t i = 0; i < results.size(); ++i) {
      const auto own = rest.first(product(num_rows[i], cols));
      rest = rest.subspan(own.size());
      results[i].part.values.assign(own.begin(), own.end());
      results[i].part.is_finite =
          std::ranges::all_of(own, [](float value) { return std::isfinite(value); });
    }
    return std::move(results);
  };
}

// Returns a row for each input that ends in its chunk, with the modes' results side by side.
Tensor Pooler::pool_inputs(std::span<const Chunk> chunks, Tensor hidden,
                           std::vector<int>& num_rows) {
  const std::vector<PoolingMode>& modes = chunks.front().sequence->pooling->plan->modes;
  const auto num_modes = static_cast<int>(modes.size());
  const Tensor all = backend_.allocate(static_cast<int>(chunks.size()), num_modes * hidden.cols);
  int num_ended = 0;
  for (int next_row = 0; const Chunk& chunk : chunks) {
    const PooledSpan span = span_of(chunk, hidden, next_row);
    const Tensor result = all.slice(num_ended, num_ended + 1).split_rows(hidden.cols);
    const bool is_whole = span.is_first() && span.is_last();
    std::shared_ptr<OwnedTensor>& partial = chunk.sequence->pooling->partial;
    if (!is_whole && !partial) partial = backend_.allocate_owned(num_modes, hidden.cols);
    const Tensor out = is_whole ? result : partial->view();
    for (int i = 0; i < num_modes; ++i) pool_span(backend_, modes[i], span, out.slice(i, i + 1));
    if (!is_whole && span.is_last()) backend_.copy_columns(out, 0, result);
    num_ended += num_rows.emplace_back(span.is_last() ? 1 : 0);
  }
  return all.slice(0, num_ended);
}

// Returns a row for each token that gets values.
Tensor Pooler::pick_tokens(std::span<const Chunk> chunks, Tensor hidden,
                           std::vector<int>& num_rows) {
  const std::optional<TokenId> tag = chunks.front().sequence->pooling->plan->step_tag_id;
  std::vector<int> picked;
  for (int row = 0; const Chunk& chunk : chunks) {
    const TokenRange tokens = output_tokens_of(chunk);
    int& count = num_rows.emplace_back(0);
    for (int index = tokens.begin; index < tokens.end; ++index, ++row) {
      if (tag && chunk.sequence->tokens[index] != *tag) continue;
      picked.push_back(row);
      ++count;
    }
  }
  if (std::ssize(picked) == hidden.rows) return hidden;
  const Tensor x = backend_.allocate(static_cast<int>(picked.size()), hidden.cols);
  if (x.rows > 0) backend_.gather_rows(hidden, picked, x);
  return x;
}

}  // namespace graft
