#include "backend/cuda/cuda_backend.h"

namespace graft::cuda {

std::unique_ptr<ExpertBank> CudaBackend::make_expert_bank(std::vector<Expert>) const {
  throw DeviceError("make_expert_bank is not written yet");
}

void CudaBackend::experts(const ExpertsOp&) { throw DeviceError("experts is not written yet"); }

}  // namespace graft::cuda
