#include "backend/cuda/cuda_backend.h"

namespace graft::cuda {

std::unique_ptr<KvStore> CudaBackend::make_kv_store(const KvLayout&, int) const {
  throw DeviceError("make_kv_store is not written yet");
}

std::size_t CudaBackend::kv_block_bytes(const KvLayout&) const {
  throw DeviceError("kv_block_bytes is not written yet");
}

void CudaBackend::rope_angles(std::span<const Position>, const Vector&, std::span<const int>, float,
                              Tensor) {
  throw DeviceError("rope_angles is not written yet");
}

void CudaBackend::rotate(Tensor, const Rotation&, Tensor) {
  throw DeviceError("rotate is not written yet");
}

void CudaBackend::attention(const AttentionOp&, KvStore&) {
  throw DeviceError("attention is not written yet");
}

void CudaBackend::whole_attention(const WholeAttentionOp&) {
  throw DeviceError("whole_attention is not written yet");
}

}  // namespace graft::cuda
