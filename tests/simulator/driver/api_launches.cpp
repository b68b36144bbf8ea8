// The driver API for modules, tensor maps, launches and graphs.
#include <cstring>

#include "driver/context.h"
#include "driver/module.h"
#include "driver/statistics.h"
#include "machine/tensor_map.h"

namespace graft::sim {

// Captured launches, which run in order.
struct Graph {
  struct Node {
    std::shared_ptr<Kernel> kernel;
    Launch launch;
  };

  std::vector<Node> nodes;
};

}  // namespace graft::sim

using namespace graft::sim;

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

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  return call_in_context([&](Context& context) {
    require(attribute == CU_FUNC_ATTRIBUTE_PTX_VERSION, "this attribute is not simulated");
    *value = context.kernels.find(function)->module()->target();
  });
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  return call_in_context([&](Context&) {
    require(type == CU_TENSOR_MAP_DATA_TYPE_FLOAT16 && rank == 2 && box[0] == TensorMap::kBoxCols &&
                box[1] % 8 == 0 && steps[0] == 1 && steps[1] == 1 &&
                interleave == CU_TENSOR_MAP_INTERLEAVE_NONE &&
                swizzle == CU_TENSOR_MAP_SWIZZLE_128B && fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            "this kind of tensor map is not simulated");
    const TensorMap encoded{.box_rows = box[1],
                            .address = reinterpret_cast<uintptr_t>(address),
                            .rows = sizes[1],
                            .cols = sizes[0],
                            .row_bytes = strides[0]};
    require((encoded.address | encoded.row_bytes) % 16 == 0, "rows must be aligned to 16 bytes");
    require(sizes[0] > 0 && sizes[1] > 0 && box[1] - 1 < 256, "a size is out of range");
    *map = {};
    std::memcpy(map, &encoded, sizeof encoded);
  });
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments,
                          void** extra) {
  return call_in_context([&](Context& context) {
    const auto kernel = context.kernels.find(function);
    Stream& queue = *context.stream(config->hStream);
    Launch launch = kernel->prepare(context, {config->gridDimX, config->gridDimY, config->gridDimZ},
                                    {config->blockDimX, config->blockDimY, config->blockDimZ},
                                    config->sharedMemBytes, arguments, extra);
    for (const CUlaunchAttribute& attribute : std::span(config->attrs, config->numAttrs)) {
      require(attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
              "this attribute is not simulated");
      launch.overlaps = attribute.value.programmaticStreamSerializationAllowed != 0;
    }
    if (queue.capture) return queue.capture->nodes.push_back({kernel, std::move(launch)});
    count(Counter::kLaunches);
    queue.submit([&context, &queue, kernel, launch = std::move(launch)] {
      kernel->run(context, queue, launch);
    });
  });
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** arguments, void** extra) {
  const CUlaunchConfig config{grid_x,  grid_y,  grid_z,       block_x,
                              block_y, block_z, shared_bytes, stream};
  return cuLaunchKernelEx(&config, function, arguments, extra);
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  return call_in_context([&](Context& context) {
    Stream& queue = *context.stream(stream);
    require(!queue.capture, "the stream is being captured already");
    queue.capture = std::make_shared<Graph>();
  });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return call_in_context([&](Context& context) {
    Stream& queue = *context.stream(stream);
    require(queue.capture != nullptr, "the stream is not being captured");
    context.graphs.add(graph, std::move(queue.capture));
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return call_in_context([&](Context& context) { context.graphs.remove(graph); });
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
    Stream& queue = *context.stream(stream);
    for (const Graph::Node& node : graph->nodes) {
      queue.submit(
          [&context, &queue, &node, graph] { node.kernel->run(context, queue, node.launch); });
    }
    count(Counter::kGraphLaunches);
    count(Counter::kGraphKernels, graph->nodes.size());
  });
}
