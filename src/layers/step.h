#pragma once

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

  // Changes nothing if there is no adapter.
  [[nodiscard]] const ModuleOverride& override_of(const Module& module) const {
    static const ModuleOverride kNone;
    return adapter == nullptr ? kNone : adapter->override_of(module);
  }
};

// The rows of a tensor, by adapter: all that a layer needs if it treats each row alone.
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

  // Calls work(segments) for each longest run of segments that are_alike(one, the next).
  template <class AreAlike, class Work>
  void for_each_run(const AreAlike& are_alike, const Work& work) const {
    for (std::size_t begin = 0, end = 1; begin < segments.size(); begin = end++) {
      while (end < segments.size() && are_alike(segments[end - 1], segments[end])) ++end;
      work(std::span(segments).subspan(begin, end - begin));
    }
  }
};

// The tokens of one forward pass, one to a row.
struct Step {
  Rows rows;
  std::vector<TokenId> tokens;
  std::vector<int> positions;
  std::vector<SequenceSpan> sequences;
  KvCache* cache = nullptr;

  // The rows whose final state somebody reads, in order, and their own adapters.
  std::vector<int> wanted_indexes;
  Rows wanted;

  // Copies the wanted rows of `x`.
  [[nodiscard]] Tensor keep_wanted(Tensor x) const {
    const Tensor kept = wanted.allocate(x.cols);
    rows.backend->gather_rows(x, wanted_indexes, kept);
    return kept;
  }
};

}  // namespace graft
