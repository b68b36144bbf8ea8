#pragma once

#include "backend/cpu/kernel_table.h"
#include "backend/cpu/kernels/simd.h"

// How matmuls are split into register tiles of a few tokens by a few panels.

namespace graft::cpu::GRAFT_ISA {

inline constexpr int kPanelVectors = kPanelRows / kLanes;
inline constexpr int kMaxTilePanels = 4;
inline constexpr int kMaxTileTokens =
    kAccumulators / kPanelVectors < 6 ? kAccumulators / kPanelVectors : 6;

template <int kValue>
struct Count {
  static constexpr int value = kValue;
};

// The most panels, up to `available`, whose sums for `tokens` tokens fit the registers.
constexpr int panels_for(int tokens, int available) {
  int panels = available;
  while (panels > 1 && tokens * panels * kPanelVectors > kAccumulators) panels /= 2;
  return panels;
}

// Calls work(Count<count>) for a count from 1 to kMax.
template <int kMax, class Work>
GRAFT_INLINE void with_count(int count, const Work& work) {
  if constexpr (kMax > 1) {
    if (count < kMax) return with_count<kMax - 1>(count, work);
  }
  work(Count<kMax>{});
}

// Calls work(token, vector) for each accumulator of a tile.
template <int kTokens, int kVectors, class Work>
GRAFT_INLINE void for_each_sum(const Work& work) {
  GRAFT_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    GRAFT_UNROLL
    for (int v = 0; v < kVectors; ++v) work(t, v);
  }
}

// Cuts `total` tokens into tiles of nearly equal size and calls work(Count<size>, first).
template <int kMax, class Work>
GRAFT_INLINE void for_each_token_tile(int total, const Work& work) {
  const int num_tiles = (total + kMax - 1) / kMax;
  const int size = total / num_tiles;
  const int num_larger = total % num_tiles;
  for (int tile = 0, first = 0; tile < num_tiles; ++tile) {
    const int count = size + (tile < num_larger ? 1 : 0);
    with_count<kMax>(count, [&](auto tokens) { work(tokens, first); });
    first += count;
  }
}

// Equally spaced panels, and the output sums that they add to.
struct PanelGroup {
  const std::byte* data;
  std::ptrdiff_t panel_stride_bytes;
  float* sums;
  std::ptrdiff_t sums_panel_stride;
  std::ptrdiff_t sums_token_stride;

  [[nodiscard]] GRAFT_INLINE PanelGroup from(int token, int panel) const {
    return {data + panel * panel_stride_bytes, panel_stride_bytes,
            sums + token * sums_token_stride + panel * sums_panel_stride, sums_panel_stride,
            sums_token_stride};
  }

  // Vectors are numbered across the panels.
  [[nodiscard]] GRAFT_INLINE const std::byte* panel_of(int vector) const {
    return data + vector / kPanelVectors * panel_stride_bytes;
  }
  [[nodiscard]] GRAFT_INLINE float* sums_of(int token, int vector) const {
    return sums + token * sums_token_stride + vector / kPanelVectors * sums_panel_stride +
           vector % kPanelVectors * kLanes;
  }
};

// Calls work(Count<panels>, PanelGroup) until the task's panels are covered. The panels of a group
// lie a quarter of the task apart, so that memory is read as four long sequential streams.
template <class Work>
GRAFT_INLINE void for_each_panel_group(const MatmulTask& task, const Work& work) {
  const auto panel_bytes = static_cast<std::ptrdiff_t>(task.weight->panel_bytes);
  const int distance = task.num_panels / kMaxTilePanels;
  const auto group_at = [&](int panel) {
    return PanelGroup{task.weight->data + (task.first_panel + panel) * panel_bytes,
                      distance * panel_bytes, task.sums + panel * kPanelRows, distance * kPanelRows,
                      task.sums_stride};
  };
  for (int panel = 0; panel < distance; ++panel) work(Count<kMaxTilePanels>{}, group_at(panel));
  for (int panel = distance * kMaxTilePanels; panel < task.num_panels; ++panel) {
    work(Count<1>{}, group_at(panel));
  }
}

enum class CacheLevel : std::uint8_t { kL2 = 2, kL1 = 3 };

// The address need not be valid.
template <CacheLevel kLevel = CacheLevel::kL1>
GRAFT_INLINE void prefetch(const void* base, std::ptrdiff_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(base) + offset),
                     0, static_cast<int>(kLevel));
}

// Keeps the compiler from computing, and spilling, every address that derives from `pointer` ahead.
template <class T>
GRAFT_INLINE T* opaque(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

// Prefetches one quantization group's scales and zero points from the panel after each of `panels`.
template <int kPanels>
GRAFT_INLINE void prefetch_next_scales(const PanelMatrix& weight, const PanelGroup& panels,
                                       int group) {
  const int scale_bytes = weight.scale_type == ScaleType::kF32 ? 4 : 2;
  GRAFT_UNROLL
  for (int panel = 0; panel < kPanels; ++panel) {
    const std::byte* next = panels.from(0, panel).data + weight.panel_bytes;
    prefetch(next, group * kPanelRows * scale_bytes);
    prefetch(next + weight.zeros_offset, group * kPanelRows);
  }
}

// Calls work(vector, its stored scales) for a group of columns.
template <int kVectors, class Work>
GRAFT_INLINE void for_each_scale(const PanelMatrix& weight, const PanelGroup& panels, int group,
                                 const Work& work) {
  const auto read_with = [&](int scale_bytes, auto read) GRAFT_LAMBDA {
    GRAFT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const std::ptrdiff_t index = std::ptrdiff_t{group} * kPanelRows + v % kPanelVectors * kLanes;
      work(v, read(panels.panel_of(v) + index * scale_bytes));
    }
  };
  switch (weight.scale_type) {
    case ScaleType::kF16:
      return read_with(2, [](const void* scales) GRAFT_LAMBDA { return load_f16(scales); });
    case ScaleType::kBf16:
      return read_with(2, [](const void* scales) GRAFT_LAMBDA { return load_bf16(scales); });
    default:
      return read_with(4, [](const void* scales) GRAFT_LAMBDA { return load<F32>(scales); });
  }
}

GRAFT_INLINE F32 load_zeros(const PanelMatrix& weight, const std::byte* panel, int group,
                            int vector) {
  if (weight.zeros_offset == 0) return splat(weight.common_zero);
  const int index = group * kPanelRows + vector % kPanelVectors * kLanes;
  return to_float(load_u8(panel + weight.zeros_offset + index));
}

}  // namespace graft::cpu::GRAFT_ISA
