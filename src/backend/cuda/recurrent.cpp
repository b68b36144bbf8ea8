#include "backend/cuda/cuda_backend.h"

namespace graft::cuda {

std::unique_ptr<StateStore> CudaBackend::make_state_store(int, int) const {
  throw DeviceError("make_state_store is not written yet");
}

void CudaBackend::convolve(const ConvOp&, StateStore&) {
  throw DeviceError("convolve is not written yet");
}

void CudaBackend::delta_rule(const DeltaOp&, StateStore&) {
  throw DeviceError("delta_rule is not written yet");
}

}  // namespace graft::cuda
