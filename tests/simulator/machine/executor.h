#pragma once

#include <cstdint>
#include <random>
#include <vector>

#include "machine/program.h"
#include "machine/warp.h"

namespace graft::sim {

struct Launch {
  Dim3 grid_size{};
  Dim3 block_size{};
  uint32_t dynamic_shared_bytes = 0;
  std::vector<uint8_t> parameters;
  bool overlaps = false;  // Programmatic dependent launch.
};

// Runs the grids of one kernel: one block at a time and one warp at a time, both in random order.
// It keeps its warps between launches, so that their constants are filled in only once.
class Executor {
 public:
  // All kernels of a device share `global_races`.
  Executor(const Program& program, int device, GlobalRaces& global_races);

  // `profile` has an element for each instruction, or is null. A Fault names the source location
  // and thread.
  void run(Launch launch, Counts* profile, std::mt19937_64& random);

 private:
  void prepare_warps(uint32_t num_threads);
  void start_warp(Warp& warp, uint32_t num_threads) const;
  void run_block(uint32_t num_threads, std::mt19937_64& random);
  bool release_barrier(const BarrierWait& barrier);
  bool release(Warp& warp);

  const Program& program_;
  GlobalRaces& global_races_;
  Block block_;
  std::vector<Warp> warps_;
  std::vector<Warp*> order_;  // The warps that this launch uses.
  Dim3 indexed_size_{};       // The block size for which thread indices are filled in.
};

}  // namespace graft::sim
