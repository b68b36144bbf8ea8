#pragma once

#include "backend/cpu/kernels/tiles.h"

// How a matmul of many tokens hides its memory traffic. Were a slab's weights fetched by its first
// token tile, that tile would wait for memory, which would then idle during the others. So each
// tile prefetches a part of the next slab, and a part of the lines that the results will go to.

namespace graft::cpu::GRAFT_ISA {

// With fewer tokens, each tile prefetches just ahead of its own reading.
inline constexpr int kManyTokens = 4 * kMaxTileTokens + 1;

// A tile calls this at each step of its inner loop.
struct PrefetchRun {
  const std::byte* data;
  std::ptrdiff_t first;
  std::ptrdiff_t step_bytes;

  GRAFT_INLINE void operator()(std::ptrdiff_t step) const {
    prefetch<CacheLevel::kL2>(data, first + step * step_bytes);
  }
};

// Where a slab lies in its panels.
struct SlabPlace {
  int first_col;
  int full_cols;  // of any slab but the last
  std::ptrdiff_t full_bytes;
  int num_steps;  // of a tile's inner loop
};

// The bytes of each panel that a thread reads after a slab, as offsets from the panel's start.
struct NextSlab {
  std::ptrdiff_t offset;
  std::ptrdiff_t size_bytes;
};

template <int kPanels>
GRAFT_INLINE NextSlab next_slab(const PanelMatrix& weight, const PanelGroup& panels,
                                const SlabPlace& place) {
  const auto panel_bytes = static_cast<std::ptrdiff_t>(weight.panel_bytes);
  const auto codes_offset = static_cast<std::ptrdiff_t>(weight.codes_offset);
  const std::ptrdiff_t end =
      codes_offset + (place.first_col / place.full_cols + 1) * place.full_bytes;
  if (end < panel_bytes) return {end, smaller(place.full_bytes, panel_bytes - end)};
  // Adjacent panels are a whole task, and the thread's next task most likely has those that follow.
  const int distance = panels.panel_stride_bytes == panel_bytes ? kPanels : 1;
  return {distance * panel_bytes, smaller(panel_bytes, codes_offset + place.full_bytes)};
}

// Calls work(Count<tokens>, first token, PrefetchRun) for each token tile of one slab of `panels`.
// The task has at least kManyTokens.
template <int kMaxTokens, int kPanels, class Work>
GRAFT_INLINE void for_each_of_many_tiles(const MatmulTask& task, const PanelGroup& panels,
                                         const SlabPlace& place, const Work& work) {
  const NextSlab next = next_slab<kPanels>(*task.weight, panels, place);
  const int num_parts = task.num_tokens / kMaxTokens / kPanels;  // of each panel
  const int part_bytes = static_cast<int>(next.size_bytes) / num_parts;
  const int step_bytes = (part_bytes + place.num_steps - 1) / place.num_steps;
  const int num_slabs = (task.weight->cols + place.full_cols - 1) / place.full_cols;
  const int slabs_left = num_slabs - 1 - place.first_col / place.full_cols;
  int tile = 0;
  for_each_token_tile<kMaxTokens>(task.num_tokens, [&](auto tokens, int first) {
    // So many tiles are all full or one short.
    if constexpr (tokens.value + 1 >= kMaxTokens) {
      // The last slabs take turns with the destination's rows.
      for (int t = slabs_left; t < tokens.value && task.destination != nullptr; t += num_slabs) {
        const std::ptrdiff_t row =
            (first + t) * task.destination_stride + (panels.sums - task.sums);
        GRAFT_UNROLL
        for (int p = 0; p < kPanels; ++p) {
          prefetch<CacheLevel::kL2>(task.destination, (row + p * panels.sums_panel_stride) * 4);
        }
      }
      const int part = smaller(tile / kPanels, num_parts - 1);
      work(tokens, first,
           PrefetchRun{panels.from(0, tile % kPanels).data, next.offset + part * part_bytes,
                       step_bytes});
      ++tile;
    }
  });
}

}  // namespace graft::cpu::GRAFT_ISA
