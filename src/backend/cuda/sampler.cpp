#include "backend/cuda/cuda_backend.h"

namespace graft::cuda {

Pending<std::vector<Sampled>> CudaBackend::sample(Tensor, std::span<const SampleOp>) {
  throw DeviceError("sample is not written yet");
}

}  // namespace graft::cuda
