#include "backend/cuda/cuda_backend.h"

namespace graft::cuda {

std::unique_ptr<Weight> CudaBackend::make_weight(const CanonicalWeight&, WeightUse) const {
  throw DeviceError("make_weight is not written yet");
}

void CudaBackend::linear(Tensor, std::span<const LinearOp>) {
  throw DeviceError("linear is not written yet");
}

void CudaBackend::gated_linear(Tensor, std::span<const LinearOp>, Tensor, Tensor, Activation) {
  throw DeviceError("gated_linear is not written yet");
}

}  // namespace graft::cuda
