#include "backend/cuda/launch_list.h"

#include <algorithm>
#include <array>
#include <type_traits>
#include <utility>

namespace graft::cuda {
namespace {

// A graph of a whole step takes a few MiB of the GPU's memory.
constexpr std::size_t kMaxGraphs = 128;
constexpr std::size_t kMaxRemembered = 4096;

// The form in which the driver takes a kernel's arguments as one block of bytes.
class PackedArgs {
 public:
  explicit PackedArgs(std::span<const std::byte> args)
      : size_(args.size()),
        extra_{CU_LAUNCH_PARAM_BUFFER_POINTER, const_cast<std::byte*>(args.data()),
               CU_LAUNCH_PARAM_BUFFER_SIZE, &size_, CU_LAUNCH_PARAM_END} {}
  PackedArgs(const PackedArgs&) = delete;
  PackedArgs& operator=(const PackedArgs&) = delete;

  void** extra() { return extra_.data(); }

 private:
  std::size_t size_;
  std::array<void*, 5> extra_;
};

}  // namespace

void LaunchList::append(CUfunction kernel, const LaunchShape& shape,
                        std::span<const std::byte> args) {
  launches_.push_back({kernel, shape, static_cast<std::uint32_t>(args_.size())});
  args_.insert(args_.end(), args.begin(), args.end());
}

void LaunchList::drop_last() {
  args_.resize(launches_.back().args_offset);
  launches_.pop_back();
}

void LaunchList::clear() {
  launches_.clear();
  args_.clear();
}

std::span<const std::byte> LaunchList::args_of(std::size_t index) const {
  const std::size_t end =
      index + 1 < launches_.size() ? launches_[index + 1].args_offset : args_.size();
  return std::span(args_).first(end).subspan(launches_[index].args_offset);
}

std::string LaunchList::key() const {
  static_assert(std::has_unique_object_representations_v<Launch>);
  std::string key(reinterpret_cast<const char*>(launches_.data()),
                  launches_.size() * sizeof(Launch));
  return key.append(reinterpret_cast<const char*>(args_.data()), args_.size());
}

void Launcher::run(const LaunchList& list, bool may_use_graph) {
  const Graph* graph = may_use_graph && list.launches().size() > 1 ? find_graph(list) : nullptr;
  if (graph == nullptr) return run_directly(list);
  check(driver().cuGraphLaunch(graph->executable.get(), device_.compute_stream()),
        "starting a step");
  ++num_replays_;
}

void Launcher::run_directly(const LaunchList& list) {
  for (std::size_t i = 0; i < list.launches().size(); ++i) {
    const auto& [kernel, shape, offset] = list.launches()[i];
    PackedArgs args(list.args_of(i));
    check(driver().cuLaunchKernel(kernel, shape.blocks.x, shape.blocks.y, shape.blocks.z,
                                  shape.num_threads, 1, 1, shape.shared_bytes,
                                  device_.compute_stream(), nullptr, args.extra()),
          "starting a step");
  }
}

// Returns null the first time that a list is seen, or if there is no memory for its graph.
const Launcher::Graph* Launcher::find_graph(const LaunchList& list) {
  std::string key = list.key();
  if (const auto found = std::ranges::find(graphs_, key, &Graph::key); found != graphs_.end()) {
    graphs_.splice(graphs_.begin(), graphs_, found);
    return &graphs_.front();
  }
  if (met_.size() >= kMaxRemembered) met_.clear();
  const std::size_t hash = std::hash<std::string>()(key);
  if (met_.insert(hash).second) return nullptr;
  met_.erase(hash);
  if (graphs_.size() >= kMaxGraphs) graphs_.pop_back();
  auto executable = instantiate(list);
  if (!executable) return nullptr;
  return &graphs_.emplace_front(Graph{std::move(key), std::move(executable)});
}

std::shared_ptr<CUgraphExec_st> Launcher::instantiate(const LaunchList& list) {
  CUgraph graph = nullptr;
  check(driver().cuGraphCreate(&graph, 0), "making a graph");
  const std::shared_ptr<CUgraph_st> owner(graph, driver().cuGraphDestroy);
  CUgraphNode previous = nullptr;
  for (std::size_t i = 0; i < list.launches().size(); ++i) {
    const auto& [kernel, shape, offset] = list.launches()[i];
    PackedArgs args(list.args_of(i));
    CUDA_KERNEL_NODE_PARAMS params{};
    params.func = kernel;
    params.gridDimX = shape.blocks.x;
    params.gridDimY = shape.blocks.y;
    params.gridDimZ = shape.blocks.z;
    params.blockDimX = shape.num_threads;
    params.blockDimY = params.blockDimZ = 1;
    params.sharedMemBytes = shape.shared_bytes;
    params.extra = args.extra();
    CUgraphNode node = nullptr;
    check(driver().cuGraphAddKernelNode(&node, graph, i == 0 ? nullptr : &previous, i == 0 ? 0 : 1,
                                        &params),
          "making a graph");
    previous = node;
  }
  CUgraphExec executable = nullptr;
  const CUresult result = driver().cuGraphInstantiateWithFlags(&executable, graph, 0);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) return nullptr;
  check(result, "making a graph");
  return {executable, [&device = device_](CUgraphExec made) {
            const Device::Current current(device);
            driver().cuGraphExecDestroy(made);
          }};
}

}  // namespace graft::cuda
