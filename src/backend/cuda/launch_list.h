#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <span>
#include <string>
#include <unordered_set>
#include <vector>

#include "backend/cuda/device.h"

namespace graft::cuda {

struct Grid {
  int x = 1;
  int y = 1;  // at most 65,535, as is z
  int z = 1;
};

struct LaunchShape {
  Grid blocks;
  int num_threads = 0;
  int shared_bytes = 0;  // dynamic
};

// Launches to run in order. Lists with equal key() have the same kernels, grids and arguments.
class LaunchList {
 public:
  struct Launch {
    CUfunction kernel = nullptr;
    LaunchShape shape;
    std::uint32_t args_offset : 31 = 0;
    std::uint32_t overlaps : 1 = 0;  // see kernels/overlap.cuh
  };

  void append(CUfunction kernel, const LaunchShape& shape, std::span<const std::byte> args,
              bool overlaps);
  void drop_last();
  void clear();

  [[nodiscard]] const std::vector<Launch>& launches() const { return launches_; }
  [[nodiscard]] std::span<const std::byte> args_of(std::size_t index) const;
  [[nodiscard]] std::string key() const;

 private:
  std::vector<Launch> launches_;
  std::vector<std::byte> args_;
};

// Runs launch lists on the compute stream. A list seen for the second time becomes a CUDA graph. A
// replay has exactly the kernels, grids and arguments of a direct run, so no batch is padded.
class Launcher {
 public:
  explicit Launcher(Device& device) : device_(device) {}

  // The device must be current.
  void run(const LaunchList& list, bool may_use_graph);

  [[nodiscard]] std::uint64_t num_replays() const { return num_replays_; }

 private:
  struct Graph {
    std::string key;
    std::shared_ptr<CUgraphExec_st> executable;
  };

  const Graph* find_graph(const LaunchList& list);
  std::shared_ptr<CUgraphExec_st> instantiate(const LaunchList& list);

  Device& device_;
  std::unordered_set<std::size_t> met_;  // hashes of the keys of lists seen once
  std::list<Graph> graphs_;              // most recently used first
  std::uint64_t num_replays_ = 0;
};

}  // namespace graft::cuda
