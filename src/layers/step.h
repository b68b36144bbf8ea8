#pragma once

#include <functional>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "cache/kv_cache.h"
#include "lora/lora_adapter.h"

namespace graft {

// Consecutive rows that use one adapter, or none.
struct Segment {
  int begin = 0;
  int end = 0;
  const LoraAdapter* adapter = nullptr;

  // What the adapter changes in `module`. Without an adapter, an empty override.
  [[nodiscard]] const ModuleOverride& override_of(const Module& module) const {
    static const ModuleOverride kNone;
    return adapter == nullptr ? kNone : adapter->override_of(module);
  }
};

// A batch's rows, divided into segments by adapter. Layers that treat each row independently need
// only this, and not the whole Step.
struct Rows {
  Backend* backend = nullptr;
  std::vector<Segment> segments;

  [[nodiscard]] int count() const { return segments.empty() ? 0 : segments.back().end; }
  [[nodiscard]] Tensor allocate(int cols) const { return backend->allocate(count(), cols); }

  void append(int num_rows, const LoraAdapter* adapter) {
    if (num_rows == 0) return;
    if (segments.empty() || segments.back().adapter != adapter) {
      segments.push_back({count(), count(), adapter});
    }
    segments.back().end += num_rows;
  }

  // A new tensor with x[t, first + i] for i < count.
  [[nodiscard]] Tensor columns(Tensor x, int first, int count) const {
    const Tensor out = backend->allocate(x.rows, count);
    backend->copy_columns(x, first, out);
    return out;
  }

  // Calls work(run) for each maximal run of segments whose neighbours satisfy are_alike(a, b).
  template <class AreAlike, class Work>
  void for_each_run(const AreAlike& are_alike, const Work& work) const {
    for (std::size_t begin = 0, end = 1; begin < segments.size(); begin = end++) {
      while (end < segments.size() && are_alike(segments[end - 1], segments[end])) ++end;
      work(std::span(segments).subspan(begin, end - begin));
    }
  }
};

// Hidden states of all of a step's rows, for a draft head to read.
struct Taps {
  static constexpr int kAfterLastNorm = -1;

  // Each is the number of layers that the state has passed through, or kAfterLastNorm.
  std::vector<int> depths;
  // Gets the state at depths[index]. Unset on ranks that only take part in computing it.
  std::function<void(int index, Tensor hidden)> keep;
};

// The tokens of one forward pass, one to a row.
struct Step {
  Rows rows;
  std::vector<TokenId> tokens;
  std::vector<Position> positions;
  // For each group of the cache plan, the same spans with that group's block tables.
  std::vector<std::vector<SequenceSpan>> sequences;
  // The same spans again, in the order of their rows, if the plan has recurrent layers.
  std::vector<StateSpan> states;
  KvCache* cache = nullptr;

  // The rows that hold tokens of images, and their features (see image_features.h).
  std::vector<int> image_rows;
  Tensor image_features;

  // The output rows, whose logits or final hidden state are read: their ascending indexes, and
  // their segments. A cached span's output rows are always its last rows.
  std::vector<int> output_indexes;
  Rows output_rows;

  // If set, gets each layer's output, and may change it. The embedding is layer -1.
  std::function<void(int layer, Tensor hidden)> after_layer;

  // For a bidirectional model, which has no cache: the rows of each input, in order, and the type
  // of each token. An input's positions count from 0.
  std::vector<TokenRange> inputs;
  std::vector<TokenId> token_types;

  Taps taps;

  // Gathers the output rows of `x` into a new tensor. Returns `x` itself if it has no columns.
  [[nodiscard]] Tensor keep_output_rows(Tensor x) const;
  // The output rows as a step of their own, for attention layers that only read the cache.
  [[nodiscard]] Step only_output_rows() const;
};

}  // namespace graft
