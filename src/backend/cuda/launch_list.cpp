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

// Stops at the first launch that fails.
CUresult launch_all(const LaunchList& list, CUstream stream) {
  CUlaunchAttribute overlap{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
  overlap.value.programmaticStreamSerializationAllowed = 1;
  for (std::size_t i = 0; i < list.launches().size(); ++i) {
    const LaunchList::Launch& launch = list.launches()[i];
    const auto& [blocks, num_threads, shared_bytes] = launch.shape;
    CUlaunchConfig config{};
    config.gridDimX = blocks.x;
    config.gridDimY = blocks.y;
    config.gridDimZ = blocks.z;
    config.blockDimX = num_threads;
    config.blockDimY = config.blockDimZ = 1;
    config.sharedMemBytes = shared_bytes;
    config.hStream = stream;
    config.attrs = &overlap;
    config.numAttrs = i > 0 && launch.overlaps != 0 ? 1 : 0;
    std::size_t size_bytes = list.args_of(i).size();
    std::array<void*, 5> extra{CU_LAUNCH_PARAM_BUFFER_POINTER,
                               const_cast<std::byte*>(list.args_of(i).data()),
                               CU_LAUNCH_PARAM_BUFFER_SIZE, &size_bytes, CU_LAUNCH_PARAM_END};
    const CUresult result =
        driver().cuLaunchKernelEx(&config, launch.kernel, nullptr, extra.data());
    if (result != CUDA_SUCCESS) return result;
  }
  return CUDA_SUCCESS;
}

}  // namespace

void LaunchList::append(CUfunction kernel, const LaunchShape& shape,
                        std::span<const std::byte> args, bool overlaps) {
  launches_.push_back({kernel, shape, static_cast<std::uint32_t>(args_.size()), overlaps});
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
  if (graph == nullptr) return check(launch_all(list, device_.compute_stream()), "starting a step");
  check(driver().cuGraphLaunch(graph->executable.get(), device_.compute_stream()),
        "starting a step");
  ++num_replays_;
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
  CUstream stream = device_.capture_stream();
  check(driver().cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED), "making a graph");
  const CUresult launched = launch_all(list, stream);
  CUgraph graph = nullptr;
  const CUresult ended = driver().cuStreamEndCapture(stream, &graph);
  const std::unique_ptr<CUgraph_st, decltype(&cuGraphDestroy)> owner(graph,
                                                                     driver().cuGraphDestroy);
  check(launched, "making a graph");
  check(ended, "making a graph");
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
