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

// Kernels to run in order. Two lists with equal keys do the same on the GPU.
class LaunchList {
 public:
  struct Launch {
    CUfunction kernel = nullptr;
    LaunchShape shape;
    std::uint32_t args_offset = 0;
  };

  void append(CUfunction kernel, const LaunchShape& shape, std::span<const std::byte> args);
  void drop_last();
  void clear();

  [[nodiscard]] const std::vector<Launch>& launches() const { return launches_; }
  [[nodiscard]] std::span<const std::byte> args_of(std::size_t index) const;
  [[nodiscard]] std::string key() const;

 private:
  std::vector<Launch> launches_;
  std::vector<std::byte> args_;
};

// Runs lists on the compute stream. One that it has met before becomes a CUDA graph, so a replay
// has exactly the kernels, grids and arguments of a direct run, and nothing is padded.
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

  void run_directly(const LaunchList& list);
  const Graph* find_graph(const LaunchList& list);
  std::shared_ptr<CUgraphExec_st> instantiate(const LaunchList& list);

  Device& device_;
  std::unordered_set<std::size_t> met_;  // hashes of keys
  std::list<Graph> graphs_;              // the latest used first
  std::uint64_t num_replays_ = 0;
};

}  // namespace graft::cuda
