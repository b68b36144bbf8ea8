#include "backend/cuda/open.h"

#include "backend/cuda/cuda_backend.h"

namespace graft::cuda {

Opened open_gpu(const OpenOptions& options) {
  const auto device = std::make_shared<Device>(options.index % count_gpus());
  const Path fastest = device->gpu().architecture == 90 ? Path::kWgmma : Path::kMma;
  auto backend = std::make_unique<CudaBackend>(device, options.is_float32 ? Path::kPlain : fastest);
  backend->stream().tuning.uses_graphs = options.uses_graphs;
  return {std::move(backend), device->gpu(), count_gpus()};
}

}  // namespace graft::cuda
