#include "backend/cuda/cuda_backend.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "backend/cuda/copy.h"

namespace graft::cuda {
namespace {

class DeviceTensor final : public OwnedTensor {
 public:
  DeviceTensor(Device& device, int rows, int cols)
      : buffer_(device.allocate(product(rows, cols, sizeof(float)))), rows_(rows), cols_(cols) {}

  [[nodiscard]] std::size_t size_bytes() const override { return buffer_.size_bytes(); }
  [[nodiscard]] Tensor view() const override { return {buffer_.as<float>(), rows_, cols_}; }

 private:
  DeviceBuffer buffer_;
  int rows_;
  int cols_;
};

}  // namespace

const char* name_of(Path path) {
  return std::array{"plain", "mma", "wgmma"}.at(static_cast<std::size_t>(path));
}

CudaBackend::CudaBackend(std::shared_ptr<Device> device, Path path)
    : device_(std::move(device)),
      path_(path),
      name_(fmt::format("cuda_sm{}_{}", device_->gpu().architecture, name_of(path))),
      stream_(device_, path == Path::kWgmma) {}

BackendTraits CudaBackend::traits() const {
  return {.is_asynchronous = true, .step_tokens = 2048, .rows_per_weight_read = 64};
}

std::unique_ptr<Vector> CudaBackend::make_vector(std::vector<float> values) const {
  return std::make_unique<DeviceVector>(device_->upload(values));
}

std::unique_ptr<OwnedTensor> CudaBackend::allocate_owned(int rows, int cols) {
  return std::make_unique<DeviceTensor>(*device_, rows, cols);
}

Pending<std::vector<float>> CudaBackend::read_later(Tensor x) {
  const std::size_t count = product(x.rows, x.cols);
  const Result<float> result = stream_.result<float>(count);
  copy_floats(stream_, x.data, result.device, count);
  return [result] {
    const std::span<const float> values = result.get();
    return std::vector<float>(values.begin(), values.end());
  };
}

void CudaBackend::write(std::span<const float> values, Tensor out) {
  copy_floats(stream_, stream_.put(values), out.data, values.size());
}

}  // namespace graft::cuda
