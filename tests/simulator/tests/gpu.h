#pragma once

#include <cuda.h>
#include <gmock/gmock.h>

#include <map>
#include <string>
#include <vector>

namespace graft::sim {

// Throws std::runtime_error unless `result` is success.
void check(CUresult result);

std::string read_file(const std::string& path);
// The fatbin that was built from `name`.cu in this folder.
std::string fatbin(const std::string& name);

struct Shape {
  unsigned blocks = 1;
  unsigned threads = 32;
  unsigned shared_bytes = 0;
  unsigned blocks_y = 1;
};

// A fresh context, current on this thread. `environment` holds settings for its lifetime.
class Gpu {
 public:
  explicit Gpu(std::map<std::string, std::string> environment = {});
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu();

  CUcontext context() const { return context_; }

 private:
  std::map<std::string, std::string> environment_;
  CUcontext context_ = nullptr;
};

// These work in the current context.

CUfunction load_kernel(const std::string& image, const std::string& name);
CUdeviceptr allocate(size_t size_bytes);

template <typename T>
CUdeviceptr upload(const std::vector<T>& values) {
  const CUdeviceptr address = allocate(values.size() * sizeof(T));
  check(cuMemcpyHtoD(address, values.data(), values.size() * sizeof(T)));
  return address;
}

template <typename T>
std::vector<T> download(CUdeviceptr address, size_t count) {
  std::vector<T> values(count);
  check(cuMemcpyDtoH(values.data(), address, count * sizeof(T)));
  return values;
}

template <typename... Arguments>
CUresult launch(CUfunction kernel, Shape shape, Arguments... arguments) {
  void* pointers[] = {static_cast<void*>(&arguments)...};
  return cuLaunchKernel(kernel, shape.blocks, shape.blocks_y, 1, shape.threads, 1, 1,
                        shape.shared_bytes, nullptr, pointers, nullptr);
}

// Launches a kernel and waits for it.
template <typename... Arguments>
CUresult run(CUfunction kernel, Shape shape, Arguments... arguments) {
  const CUresult result = launch(kernel, shape, arguments...);
  return result != CUDA_SUCCESS ? result : cuStreamSynchronize(nullptr);
}

}  // namespace graft::sim
