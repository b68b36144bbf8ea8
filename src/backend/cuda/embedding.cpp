#include "backend/cuda/cuda_backend.h"

namespace graft::cuda {

std::unique_ptr<EmbeddingTable> CudaBackend::make_embedding_table(const CanonicalWeight&) const {
  throw DeviceError("make_embedding_table is not written yet");
}

void CudaBackend::embed(const EmbeddingTable&, std::span<const TokenId>, Tensor) {
  throw DeviceError("embed is not written yet");
}

}  // namespace graft::cuda
