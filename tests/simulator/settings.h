#pragma once

#include <cstddef>
#include <cstdint>

namespace graft::sim {

struct Card {
  const char* key;  // Its name in GRAFT_SIM_CARD.
  const char* name;
  int architecture;  // 86 for compute capability 8.6.
  int num_multiprocessors;
  int max_shared_kib;  // For one block, after opting in.
  // Tensor cores add `sum_block` products at a time, each truncated to `sum_bits` fraction bits.
  int sum_block;
  int sum_bits;
};

// The GRAFT_SIM_* environment variables, which README.md describes.
struct Settings {
  // Throws a Fault for a value that it does not know.
  static Settings from_environment();

  Card card{};
  int num_devices = 0;  // After CUDA_VISIBLE_DEVICES.
  size_t memory_bytes = 0;
  int driver_version = 0;
  uint64_t seed = 0;
  uint64_t max_branches = 0;
  bool check_races = true;
  bool exact_sums = false;
  bool foreign_kernels = false;
  // Faults to inject. Launches and allocations count from 1, and 0 means never.
  uint64_t failing_launch = 0;
  uint64_t hanging_launch = 0;
  uint64_t failing_allocation = 0;
  bool wrong_mma = false;
  bool wrong_wgmma = false;
};

// The settings in force. They change only in a cuInit at which no context is alive.
Settings& settings();

}  // namespace graft::sim
