#include "backend/cuda/cuda_backend.h"

namespace graft::cuda {

void CudaBackend::gather_rows(Tensor, std::span<const int>, Tensor) {
  throw DeviceError("gather_rows is not written yet");
}

void CudaBackend::scatter_rows(Tensor, std::span<const int>, Tensor) {
  throw DeviceError("scatter_rows is not written yet");
}

void CudaBackend::mix_rows(Tensor, std::span<const int>, std::span<const float>, Tensor) {
  throw DeviceError("mix_rows is not written yet");
}

void CudaBackend::copy_columns(Tensor, int, Tensor) {
  throw DeviceError("copy_columns is not written yet");
}

void CudaBackend::place_columns(Tensor, int, Tensor) {
  throw DeviceError("place_columns is not written yet");
}

void CudaBackend::scatter_columns(Tensor, std::span<const int>, Tensor) {
  throw DeviceError("scatter_columns is not written yet");
}

void CudaBackend::scale(Tensor, float) { throw DeviceError("scale is not written yet"); }

void CudaBackend::scale_rows(Tensor, Tensor) { throw DeviceError("scale_rows is not written yet"); }

void CudaBackend::scale_columns(Tensor, const Vector&) {
  throw DeviceError("scale_columns is not written yet");
}

void CudaBackend::shift_columns(Tensor, const Vector&) {
  throw DeviceError("shift_columns is not written yet");
}

void CudaBackend::add_to(Tensor, Tensor) { throw DeviceError("add_to is not written yet"); }

void CudaBackend::clamp(Tensor, float, float) { throw DeviceError("clamp is not written yet"); }

void CudaBackend::activate(Tensor, Activation, Tensor) {
  throw DeviceError("activate is not written yet");
}

void CudaBackend::rms_norm(Tensor, const Vector&, float, Tensor) {
  throw DeviceError("rms_norm is not written yet");
}

void CudaBackend::rms_norm_by_segment(Tensor, std::span<const VectorSegment>, float, Tensor) {
  throw DeviceError("rms_norm_by_segment is not written yet");
}

void CudaBackend::center(Tensor, Tensor) { throw DeviceError("center is not written yet"); }

}  // namespace graft::cuda
