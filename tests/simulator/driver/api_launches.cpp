// The driver API for modules, launches and graphs.
#include <algorithm>
#include <numeric>

#include "driver/context.h"
#include "driver/module.h"
#include "driver/statistics.h"

namespace graft::sim {

// A node's handle is its index plus one.
struct Graph {
  struct Node {
    std::shared_ptr<Kernel> kernel;
    Launch launch;
    std::vector<size_t> dependencies;
  };

  std::vector<Node> nodes;
};

}  // namespace graft::sim

using namespace graft::sim;

namespace {

// Runs the nodes from the last to the first, each after those it depends on. A missing dependency
// thus changes the order.
void submit_graph(Context& context, Stream& stream, const std::shared_ptr<Graph>& graph) {
  std::vector<bool> submitted(graph->nodes.size());
  std::vector<size_t> pending(submitted.size());
  std::iota(pending.begin(), pending.end(), 0);
  while (!pending.empty()) {
    const size_t index = pending.back();
    const Graph::Node& node = graph->nodes[index];
    const auto missing =
        std::ranges::find_if(node.dependencies, [&](size_t other) { return !submitted[other]; });
    if (missing != node.dependencies.end()) {
      pending.push_back(*missing);
      continue;
    }
    pending.pop_back();
    if (submitted[index]) continue;
    submitted[index] = true;
    stream.submit(
        [&context, &stream, &node, graph] { node.kernel->run(context, stream, node.launch); });
  }
}

}  // namespace

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return call_in_context([&](Context& context) {
    context.modules.add(module, std::make_shared<Module>(image, context.device));
  });
}

CUresult cuModuleUnload(CUmodule module) {
  return call_in_context([&](Context& context) {
    const auto removed = context.modules.remove(module);
    for (const auto& kernel : context.kernels.all()) {
      if (kernel->module() == removed.get()) context.kernels.remove(kernel.get());
    }
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return call_in_context([&](Context& context) {
    const auto owner = context.modules.find(module);
    if (!owner->has_kernel(name)) throw Fault(CUDA_ERROR_NOT_FOUND, "");
    for (const auto& kernel : context.kernels.all()) {
      if (kernel->module() != owner.get() || kernel->name() != name) continue;
      *function = reinterpret_cast<CUfunction>(kernel.get());
      return;
    }
    context.kernels.add(function, std::make_shared<Kernel>(owner, name));
  });
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  return call_in_context([&](Context& context) {
    const auto kernel = context.kernels.find(function);
    if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) return;
    require(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            "this attribute is not simulated");
    kernel->allow_dynamic_shared(context, value);
  });
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** arguments, void** extra) {
  return call_in_context([&](Context& context) {
    const auto kernel = context.kernels.find(function);
    Stream& queue = *context.stream(stream);
    Launch launch = kernel->prepare(context, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z},
                                    shared_bytes, arguments, extra);
    count(Counter::kLaunches);
    queue.submit([&context, &queue, kernel, launch = std::move(launch)] {
      kernel->run(context, queue, launch);
    });
  });
}

CUresult cuGraphCreate(CUgraph* graph, unsigned) {
  return call_in_context(
      [&](Context& context) { context.graphs.add(graph, std::make_shared<Graph>()); });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return call_in_context([&](Context& context) { context.graphs.remove(graph); });
}

CUresult cuGraphAddKernelNode(CUgraphNode* handle, CUgraph graph, const CUgraphNode* dependencies,
                              size_t num_dependencies, const CUDA_KERNEL_NODE_PARAMS* parameters) {
  return call_in_context([&](Context& context) {
    std::vector<Graph::Node>& nodes = context.graphs.find(graph)->nodes;
    Graph::Node node{context.kernels.find(parameters->func)};
    node.launch = node.kernel->prepare(
        context, {parameters->gridDimX, parameters->gridDimY, parameters->gridDimZ},
        {parameters->blockDimX, parameters->blockDimY, parameters->blockDimZ},
        parameters->sharedMemBytes, parameters->kernelParams, parameters->extra);
    for (CUgraphNode dependency : std::span(dependencies, num_dependencies)) {
      node.dependencies.push_back(reinterpret_cast<uintptr_t>(dependency) - 1);
      require(node.dependencies.back() < nodes.size(), "a dependency is not a node of the graph");
    }
    nodes.push_back(std::move(node));
    *handle = reinterpret_cast<CUgraphNode>(nodes.size());
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  return call_in_context([&](Context& context) {
    count(Counter::kGraphsBuilt);
    context.executable_graphs.add(executable, std::make_shared<Graph>(*context.graphs.find(graph)));
  });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return call_in_context([&](Context& context) { context.executable_graphs.remove(executable); });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  return call_in_context([&](Context& context) {
    const auto graph = context.executable_graphs.find(executable);
    submit_graph(context, *context.stream(stream), graph);
    count(Counter::kGraphLaunches);
    count(Counter::kGraphKernels, graph->nodes.size());
  });
}
