// The state on which instructions work.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "machine/global_races.h"
#include "machine/mbarriers.h"
#include "machine/program.h"
#include "machine/shared_memory.h"

namespace graft::sim {

using Dim3 = std::array<uint32_t, 3>;

// One register of 32 bits, in all lanes.
struct alignas(32) Row {
  uint32_t lanes[kWarpSize];
};

// The position of the `index`th element of a grid or block, where x varies fastest.
inline Dim3 unflatten(uint64_t index, const Dim3& size) {
  return {static_cast<uint32_t>(index % size[0]), static_cast<uint32_t>(index / size[0] % size[1]),
          static_cast<uint32_t>(index / size[0] / size[1])};
}

struct Block {
  Counts& counts_of(const Instruction& instruction) const {
    return profile[&instruction - program->code.data()];
  }

  const Program* program = nullptr;
  Counts* profile = nullptr;            // One for each instruction, or null.
  GlobalRaces* global_races = nullptr;  // Null if races are not checked.
  std::span<uint8_t> parameters;
  int device = 0;
  Dim3 grid_size{};
  Dim3 size{};
  Dim3 index{};
  uint32_t dynamic_shared_bytes = 0;
  bool overlaps = false;  // Whether the launch may start before earlier ones end.
  SharedMemory shared;
  Mbarriers mbarriers;
};

// One cp.async of a warp, which has not been awaited by all its lanes yet.
struct PendingCopy {
  LaneMask lanes;
  uint32_t size_bytes;
  uint32_t to[kWarpSize];
  uint32_t valid_bytes[kWarpSize];  // The rest is filled with zeros.
  uint32_t group[kWarpSize];
  uint8_t* from[kWarpSize];
};

// One wgmma that has not been awaited yet.
struct PendingProduct {
  const Instruction* instruction;
  uint32_t group;
  bool accumulates;
  uint64_t descriptors[2];  // Of A and B.
};

struct BarrierWait {
  enum Reduction : uint8_t { kNone, kCount, kAll, kAny };

  const Instruction* instruction = nullptr;  // Null if the warp is not at a barrier.
  uint32_t id = 0;
  uint32_t num_threads = 0;  // 0 for the whole block.
  Reduction reduction = kNone;
  LaneMask votes = 0;
  std::optional<uint32_t> parity;  // If set, `id` is the address of an mbarrier.
};

struct Warp {
  // Lanes that are at the same instruction.
  struct Path {
    uint32_t pc;
    LaneMask lanes;
    bool waiting;  // For other lanes to reach this collective instruction.
  };

  template <typename T>
  T* at(uint32_t offset) {
    return reinterpret_cast<T*>(reinterpret_cast<uint8_t*>(registers.data()) + offset);
  }

  // The lanes of an instruction's operand. A predicate is a single LaneMask.
  template <typename T = uint32_t>
  T* operand(const Instruction& instruction, int position) {
    return at<T>(instruction.operands[position]);
  }

  void set_predicate(const Instruction& instruction, int position, LaneMask value,
                     LaneMask active) {
    LaneMask& predicate = *operand<LaneMask>(instruction, position);
    predicate = (predicate & ~active) | (value & active);
  }

  std::vector<Row> registers;
  Block* block = nullptr;
  int index = 0;
  LaneMask alive = 0;
  std::vector<Path> paths;  // In order of pc.
  BarrierWait barrier;
  uint64_t num_branches = 0;
  std::array<Row, 3> thread_index{};
  std::vector<uint8_t> local;  // Lane after lane.
  std::vector<PendingCopy> copies;
  Row copy_groups{};  // How many groups each lane has committed.
  std::vector<PendingProduct> products;
  std::vector<Row> product_fragments;  // Their operands in order, as read when they were issued.
  uint32_t product_groups = 0;
  bool products_fenced = false;
  bool is_early = false;  // Whether earlier launches may still be running.
};

inline int first_lane(LaneMask lanes) { return std::countr_zero(lanes); }
inline bool has_lane(LaneMask lanes, int lane) { return (lanes >> lane & 1) != 0; }

template <typename Visit>
[[gnu::always_inline]] inline void for_each_lane(LaneMask lanes, Visit visit) {
  for (; lanes != 0; lanes &= lanes - 1) visit(first_lane(lanes));
}

}  // namespace graft::sim
